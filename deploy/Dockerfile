# From the repository's root: docker build -f deploy/Dockerfile --target cpu -t ddpctl:cpu .
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-cudnn-devel-ubuntu22.04
ARG DEBIAN_IMAGE=debian:12-slim
FROM ${CUDA_IMAGE} AS nvidia

FROM ${DEBIAN_IMAGE} AS build
COPY . /source
RUN /source/scripts/deb /packages

FROM build AS build-cuda
COPY --from=nvidia /usr/local/cuda/ /usr/local/cuda/
COPY --from=nvidia /usr/include/nccl.h /usr/local/cuda/include/
RUN --mount=from=nvidia,source=/usr/lib/x86_64-linux-gnu,target=/nvidia \
    --mount=from=nvidia,source=/usr/include/x86_64-linux-gnu,target=/headers \
    for name in /headers/cudnn*_v9.h; do cp $name /usr/local/cuda/include/$(basename $name _v9.h).h; done && \
    mkdir /libraries && cd /usr/local/cuda/lib64 && \
    cp -a /nvidia/libcudnn*.so.* /nvidia/libnccl.so.* libcublas*.so.* libnvrtc*.so.* /libraries && \
    ln -s /libraries/libcudnn.so.9 libcudnn.so && ln -s /libraries/libnccl.so.2 libnccl.so
RUN cd /source && cmake --preset release && scripts/build && \
    cmake --install build --component cuda --prefix /gpu

FROM build AS build-wheel
RUN /source/scripts/wheel --packages && apt-get install -y --no-install-recommends python3-pip && \
    CXX=c++ pip wheel --no-deps --config-settings=cmake.define.DDP_WERROR=ON --wheel-dir /wheels /source && \
    cp /source/deploy/add-python.sh /wheels

FROM ${DEBIAN_IMAGE} AS cpu
RUN --mount=from=build,source=/packages,target=/packages \
    apt-get update && apt-get install -y --no-install-recommends /packages/ddpctl_*.deb && \
    rm -r /var/lib/apt/lists/* && \
    groupadd --gid 7470 ddp && useradd --uid 7470 --gid 7470 --create-home --home-dir /var/lib/ddpctl ddp
USER 7470:7470
CMD ["ddpctl", "--help"]

FROM cpu AS cuda
COPY --from=build-cuda /libraries/ /usr/lib/ddpctl/nvidia/
COPY --from=build-cuda /gpu/ /usr/
ENV LD_LIBRARY_PATH=/usr/lib/ddpctl/nvidia:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM cpu AS pytorch
ARG PYTHON_PACKAGES=torch
USER root
RUN --mount=from=build-wheel,source=/wheels,target=/wheels sh /wheels/add-python.sh ${PYTHON_PACKAGES}
ENV PATH=/usr/lib/ddpctl/python/bin:/usr/local/bin:/usr/bin:/bin
USER 7470:7470

# Written out again, because buildah takes no stage's name from an ARG.
FROM cuda AS cuda-pytorch
ARG PYTHON_PACKAGES=torch
USER root
RUN --mount=from=build-wheel,source=/wheels,target=/wheels sh /wheels/add-python.sh ${PYTHON_PACKAGES}
ENV PATH=/usr/lib/ddpctl/python/bin:/usr/local/bin:/usr/bin:/bin
USER 7470:7470
