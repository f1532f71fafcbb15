# A host stand-in for the NVIDIA calls that the CUDA back end makes. It checks wiring, says
# nothing about a GPU, and is never installed.
add_library(ddp_stand_in OBJECT
  cublas.cc cudnn.cc cudnn_attention.cc cudnn_math.cc kernel_host.cc kernels_on_host.cc machine.cc
  nccl.cc nvrtc.cc runtime.cc)
set_target_properties(ddp_stand_in PROPERTIES UNITY_BUILD OFF)  # Each file plays another library.
target_compile_options(ddp_stand_in PRIVATE -O2)
set_source_files_properties(cudnn_math.cc PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(nvrtc.cc PROPERTIES
  COMPILE_DEFINITIONS DDP_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
target_include_directories(ddp_stand_in SYSTEM PUBLIC ${DDP_CUDA_INCLUDES})
find_package(Boost CONFIG REQUIRED COMPONENTS context)
target_link_libraries(ddp_stand_in PUBLIC ddp_os Boost::context)
ddp_use_headers(base ddp_stand_in)

add_library(ddp_cuda_stand_in MODULE)
target_link_libraries(ddp_cuda_stand_in PRIVATE ddp_cuda_host ddp_stand_in)
target_link_options(ddp_cuda_stand_in PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

add_library(ddp_nvml_stand_in MODULE nvml.cc)
set_target_properties(ddp_nvml_stand_in PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1)

add_library(ddp_driver_stand_in MODULE driver.cc)
target_include_directories(ddp_driver_stand_in SYSTEM PRIVATE ${CUDA_INCLUDE})
set_target_properties(ddp_driver_stand_in PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/driver)
# cuDNN wants these to exist. Like cuInit, they find no device.
foreach(name cuCtxGetCurrent cuCtxGetDevice cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent
    cuDeviceGet cuDeviceGetAttribute cuDevicePrimaryCtxRelease cuDevicePrimaryCtxReset
    cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncGetAttribute cuFuncSetAttribute cuGetErrorName
    cuKernelGetAttribute cuKernelSetAttribute cuLaunchCooperativeKernel cuLaunchKernel
    cuLaunchKernelEx cuLibraryLoadFromFile cuLinkAddData cuLinkAddData_v2 cuLinkAddFile_v2
    cuLinkComplete cuLinkCreate cuLinkCreate_v2 cuLinkDestroy cuMemcpyDtoH_v2 cuModuleGetFunction
    cuModuleGetGlobal_v2 cuModuleLoadData cuModuleLoadDataEx cuModuleLoadFatBinary cuModuleUnload
    cuOccupancyMaxActiveBlocksPerMultiprocessor cuOccupancyMaxPotentialClusterSize cuStreamGetCtx
    cuStreamSynchronize cuTensorMapEncodeTiled)
  target_link_options(ddp_driver_stand_in PRIVATE LINKER:--defsym=${name}=cuInit)
endforeach()

add_executable(ddp-stand-in-tests stand_in_test.cc)
target_link_libraries(ddp-stand-in-tests PRIVATE ddp_cuda_host ddp_stand_in ddp_cpu GTest::gmock_main)

add_executable(ddp-gpu-fault-tests fault_test.cc forked_ranks.cc)
target_link_libraries(ddp-gpu-fault-tests PRIVATE
  ddp_cuda_host ddp_stand_in ddp_train onnx_protos GTest::gmock_main)
set_target_properties(ddp-gpu-fault-tests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
ddp_use_headers(protobuf ddp-gpu-fault-tests ddp-stand-in-tests)
gtest_discover_tests(ddp-gpu-fault-tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 300)

set_target_properties(ddp_cuda_stand_in ddp_nvml_stand_in ddp-stand-in-tests PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
gtest_discover_tests(ddp-stand-in-tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT 120)

add_test(NAME OnnxNodes.stand_in COMMAND ddp-onnx-node-tests)
set_tests_properties(OnnxNodes.stand_in PROPERTIES ENVIRONMENT
  "DDP_TEST_DEVICE=cuda:0;DDP_CUDA_LIBRARY=${CMAKE_CURRENT_BINARY_DIR}/libddp_cuda_stand_in.so")
