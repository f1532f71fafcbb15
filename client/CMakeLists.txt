ddp_optimize(-Og)

ddp_library(ddp_client_ui ui HEADERS protobuf PUBLIC ddp_job)
ddp_library(ddp_client_api api HEADERS grpc PUBLIC ddp_artifact ddp_client_ui ddp_rpc)
ddp_library(ddp_client_local local HEADERS grpc PUBLIC ddp_client_api)
ddp_library(ddp_client_commands commands HEADERS grpc PUBLIC ddp_client_local ddp_storage)

add_executable(ddpctl main.cc)
target_link_libraries(ddpctl PRIVATE ddp_client_commands)
ddp_use_headers(grpc ddpctl)
add_dependencies(ddpctl ddp-coordinator ddp-worker)

if(DDP_PYTHON)
  add_subdirectory(python)
endif()
