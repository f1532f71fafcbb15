# The interface between the trainer and the back ends.
add_library(ddp_device INTERFACE)
target_link_libraries(ddp_device INTERFACE ddp_collective ddp_data ddp_graph)
