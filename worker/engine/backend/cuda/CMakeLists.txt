# A library that the trainer loads at run time, so that one build serves hosts with and without
# a GPU. The host code is an object library because the tests link it to their stand-in too.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(ddp_cuda_host OBJECT ${sources} ${CMAKE_CURRENT_BINARY_DIR}/kernel_headers.cc)
target_include_directories(ddp_cuda_host SYSTEM PUBLIC ${DDP_CUDA_INCLUDES})
target_link_libraries(ddp_cuda_host PUBLIC ddp_device)
ddp_use_headers(base ddp_cuda_host)
set_target_properties(ddp_cuda_host PROPERTIES CXX_VISIBILITY_PRESET hidden)

# What the generated kernels include.
set(function_h ${PROJECT_SOURCE_DIR}/worker/engine/graph/function.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${function_h} kernels/packs.cuh)
file(READ ${function_h} function)
file(READ kernels/packs.cuh packs)
file(CONFIGURE OUTPUT kernel_headers.cc @ONLY CONTENT [[
namespace ddp::engine::cuda {
extern const char* const kFunctionHeader = R"file(@function@)file";
extern const char* const kPacksHeader = R"file(@packs@)file";
}
]])

# Machine code for sm_80 and every later GPU that this nvcc knows, and PTX for those to come.
execute_process(COMMAND ${NVCC} --list-gpu-code OUTPUT_VARIABLE known)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL)
set(targets)
foreach(number IN LISTS known)
  if(number GREATER_EQUAL 80)
    list(APPEND targets -gencode=arch=compute_${number},code=sm_${number})
  endif()
endforeach()
list(GET known -1 newest)
list(APPEND targets -gencode=arch=compute_${newest},code=compute_${newest})

add_custom_command(
  OUTPUT kernels.o
  COMMAND ${NVCC} -std=c++20 -O3 --fmad=false ${targets} --threads 0 -Xptxas=--warn-on-spills
          $<$<BOOL:${DDP_WERROR}>:--Werror=all-warnings> -Xcompiler=-fPIC,-fvisibility=hidden
          -I ${PROJECT_SOURCE_DIR} -MD -MF kernels.d -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu
          -o ${CMAKE_CURRENT_BINARY_DIR}/kernels.o
  DEPENDS kernels/kernels.cu
  DEPFILE kernels.d
  COMMAND_EXPAND_LISTS)

add_library(ddp_cuda MODULE kernels.o)
target_link_libraries(ddp_cuda PRIVATE
  ddp_cuda_host ${CUDART_LIBRARY} ${CUDNN_LIBRARY} ${CUBLASLT_LIBRARY} ${NCCL_LIBRARY}
  ${NVRTC_LIBRARY} ${CMAKE_DL_LIBS} rt)
target_link_options(ddp_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
