# What `cmake --install` installs, and the Debian packages that CPack makes of it.

# The programs find each other and the GPU library by their own real paths.
install(TARGETS ddpctl ddp-coordinator ddp-launcher ddp-trainer ddp-worker
        DESTINATION lib/ddpctl/bin COMPONENT main)
foreach(program ddpctl ddp-coordinator ddp-worker)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
  file(CREATE_LINK ../lib/ddpctl/bin/${program} ${PROJECT_BINARY_DIR}/links/${program} SYMBOLIC)
  install(FILES ${PROJECT_BINARY_DIR}/links/${program} DESTINATION bin COMPONENT main)
endforeach()

install(FILES deploy/systemd/ddp-coordinator.service deploy/systemd/ddp-worker@.service
        DESTINATION lib/systemd/system COMPONENT main)
install(FILES deploy/systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME ddpctl.conf COMPONENT main)
install(FILES deploy/systemd/tmpfiles.conf DESTINATION lib/tmpfiles.d RENAME ddpctl.conf COMPONENT main)
install(DIRECTORY deploy/systemd/defaults DESTINATION share/ddpctl COMPONENT main)
install(FILES deploy/completion/ddpctl.bash DESTINATION share/bash-completion/completions RENAME ddpctl COMPONENT main)
install(FILES deploy/completion/ddpctl.zsh DESTINATION share/zsh/vendor-completions RENAME _ddpctl COMPONENT main)
install(FILES deploy/completion/ddpctl.fish DESTINATION share/fish/vendor_completions.d COMPONENT main)
install(PROGRAMS deploy/slurm.sh deploy/slurm-job.sh DESTINATION share/ddpctl COMPONENT main)
install(DIRECTORY deploy/monitoring DESTINATION share/ddpctl COMPONENT main)
install(FILES examples/lenet/job.yaml examples/lenet/lenet.onnx DESTINATION share/ddpctl/lenet COMPONENT main)
install(DIRECTORY docs/ DESTINATION share/doc/ddpctl COMPONENT main)

set(CPACK_GENERATOR DEB)
set(CPACK_COMPONENTS_ALL main)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The ddpctl project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Distributed training with the same result on any number of workers")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME ddpctl)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "The command line, the coordinator and the worker, with their systemd units.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "ddpctl-cuda, dataset-fashion-mnist")
set(CPACK_DEBIAN_MAIN_PACKAGE_CONTROL_EXTRA
    ${PROJECT_SOURCE_DIR}/deploy/debian/postinst ${PROJECT_SOURCE_DIR}/deploy/debian/prerm)

if(DDP_HAS_CUDA)
  install(FILES ${PROJECT_BINARY_DIR}/lib/libddp_cuda.so DESTINATION lib/ddpctl/lib COMPONENT cuda)
  list(APPEND CPACK_COMPONENTS_ALL cuda)
  string(REPLACE "." "-" release ${DDP_CUDA_VERSION})
  string(REGEX MATCH "^[0-9]+" major ${DDP_CUDA_VERSION})
  set(CPACK_DEBIAN_CUDA_PACKAGE_NAME ddpctl-cuda)
  set(CPACK_DEBIAN_CUDA_DESCRIPTION "The GPU library. Its dependencies are in NVIDIA's repository.")
  set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS
      "ddpctl (= ${PROJECT_VERSION}), cuda-nvrtc-${release}, libcublas-${release}, libcudnn9-cuda-${major}, libnccl2")
endif()
include(CPack)
