ddp_optimize(-Og)

ddp_library(ddp_launch . HEADERS protobuf PUBLIC ddp_job ddp_net)

add_executable(ddp-launcher main.cc)
target_link_libraries(ddp-launcher PRIVATE ddp_launch)
ddp_use_headers(protobuf ddp-launcher)
