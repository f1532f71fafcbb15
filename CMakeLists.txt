cmake_minimum_required(VERSION 3.25)
project(ddpctl VERSION 0.1.0 LANGUAGES C CXX)

option(DDP_BUILD_TESTS "Build the C++ tests" ON)
option(DDP_CUDA "Build the GPU library if the CUDA toolkit is found" ON)
option(DDP_PYTHON "Build the Python package" OFF)
option(DDP_WERROR "Treat compiler warnings as errors" OFF)
set(DDP_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Libraries.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client)
include(cmake/Packages.cmake)

# Everything that is installed. The target ddpctl alone is enough on a machine without a GPU.
add_custom_target(programs)
add_dependencies(programs ddpctl)
if(DDP_HAS_CUDA)
  add_dependencies(programs ddp_cuda)
endif()

if(DDP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
