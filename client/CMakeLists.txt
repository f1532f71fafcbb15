ddp_library(ddp_client
  SOURCES commands.cc coordinator_client.cc describe.cc doctor.cc local_cluster.cc
          model_tools.cc progress_view.cc submit.cc
  PUBLIC ddp_rpc)

add_executable(ddpctl main.cc)
target_link_libraries(ddpctl PRIVATE ddp_client CLI11::CLI11)
add_dependencies(ddpctl ddp-coordinator ddp-worker)
