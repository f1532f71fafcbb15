# A library that the trainer loads at run time, so that one build serves hosts with and without
# a GPU. The host code is an object library because the tests link it to their stand-in too.
add_library(ddp_cuda_host OBJECT
  conv.cc cuda_device.cc cudnn_graph.cc errors.cc feed.cc gpu.cc lower.cc lower_kernels.cc
  lower_products.cc matmul.cc nccl_group.cc plugin.cc program.cc routine.cc)
target_include_directories(ddp_cuda_host SYSTEM PUBLIC ${DDP_CUDA_INCLUDES})
target_link_libraries(ddp_cuda_host PUBLIC ddp_device)
set_target_properties(ddp_cuda_host PROPERTIES CXX_VISIBILITY_PRESET hidden)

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
  COMMAND ${NVCC} -std=c++20 -O3 --fmad=false ${targets} --threads 0
          $<$<BOOL:${DDP_WERROR}>:--Werror=all-warnings> -Xcompiler=-fPIC,-fvisibility=hidden
          -I ${PROJECT_SOURCE_DIR} -MD -MF kernels.d -c ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
          -o ${CMAKE_CURRENT_BINARY_DIR}/kernels.o
  DEPENDS kernels.cu
  DEPFILE kernels.d
  COMMAND_EXPAND_LISTS)

add_library(ddp_cuda MODULE kernels.o)
target_link_libraries(ddp_cuda PRIVATE
  ddp_cuda_host ${CUDART_LIBRARY} ${CUDNN_LIBRARY} ${CUBLASLT_LIBRARY} ${NCCL_LIBRARY}
  ${CMAKE_DL_LIBS} rt)
target_link_options(ddp_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
add_dependencies(ddp-trainer ddp_cuda)
