# The interface between the trainer and the back ends.
add_library(ddp_device INTERFACE)
target_link_libraries(ddp_device INTERFACE ddp_comm ddp_graph)

add_subdirectory(cpu)
if(DDP_HAS_CUDA)
  add_subdirectory(cuda)
endif()
ddp_library(ddp_backend . HEADERS protobuf PUBLIC ddp_cpu ddp_job)
