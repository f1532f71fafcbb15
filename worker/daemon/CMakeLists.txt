ddp_optimize(-Og)

ddp_library(ddp_daemon . HEADERS grpc SUBFOLDERS sandbox PUBLIC ddp_artifact ddp_checkpoint ddp_service ddp_storage)

add_executable(ddp-worker main.cc)
target_link_libraries(ddp-worker PRIVATE ddp_daemon)
ddp_use_headers(grpc ddp-worker)
add_dependencies(ddp-worker ddp-launcher ddp-trainer)
