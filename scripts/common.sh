# Shared by the scripts in this folder. Source it; it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/ddpctl
VENV=$CACHE/venv
PYTHON_3_12=$CACHE/python3.12/bin/python3

# Installs those of the named Debian packages that are missing.
need_packages() {
  local package missing=() as_root=()
  for package in "$@"; do
    dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

LIBRARIES=(libabsl-dev libboost-context-dev libcli11-dev libcurl4-openssl-dev libdlpack-dev
  libgmock-dev libgrpc++-dev libpugixml-dev
  libgtest-dev libhwy-dev libjpeg-dev libminizip-dev libonnx-dev libpng-dev libprotobuf-dev
  libspdlog-dev libsqlite3-dev libssl-dev libsystemd-dev libwebp-dev libxxhash-dev libyaml-cpp-dev
  nlohmann-json3-dev prometheus-cpp-dev zlib1g-dev)

need_build_packages() {
  need_packages g++ cmake ninja-build ccache pkg-config dataset-fashion-mnist protobuf-compiler \
    protobuf-compiler-grpc "${LIBRARIES[@]}"
}

need_python() {
  need_packages python3 python3-venv python3-dev ca-certificates
  cmp -s requirements-dev.txt "$VENV/requirements-dev.txt" && return 0
  /usr/bin/python3 -m venv "$VENV"
  "$VENV/bin/pip" install --quiet --no-cache-dir -r requirements-dev.txt
  cp requirements-dev.txt "$VENV/"
}

# Debian 12 has only 3.11.
need_python_3_12() {
  [[ -x $PYTHON_3_12 ]] || micromamba create --quiet --yes --prefix "$CACHE/python3.12" -c conda-forge python=3.12
}

# Debian lacks these. Without micromamba, the tests that need them look on PATH, or skip.
need_conda_packages() {
  local prefix=$CACHE/programs/$1
  export PATH=$PATH:$prefix/bin
  command -v micromamba >/dev/null || return 0
  [[ -d $prefix/bin ]] || micromamba create --quiet --yes --prefix "$prefix" -c conda-forge "${@:2}"
}

need_platforms() {
  need_packages buildah munge slurm-wlm
  need_conda_packages kubernetes etcd kubernetes-client kubernetes-server
}

need_test_programs() {
  need_packages chromium chromium-driver debootstrap fish fonts-dejavu-core fortunes iproute2 \
    libonnx-testdata prometheus systemd util-linux zsh
  need_conda_packages tests docker-compose kubernetes-helm kustomize minio-server
  need_python
}
