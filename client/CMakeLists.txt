ddp_library(ddp_client
  SOURCES certificates.cc commands.cc compare.cc comparison.cc comparison_report.cc
          coordinator_client.cc describe.cc doctor.cc ignore_rules.cc init.cc local_cluster.cc
          model_tools.cc pack_folder.cc plan.cc private_socket.cc progress_view.cc run.cc shipping.cc
          submit.cc table.cc tokens.cc top.cc
  PUBLIC ddp_rpc)

add_executable(ddpctl completion.cc main.cc)
target_link_libraries(ddpctl PRIVATE ddp_client)
add_dependencies(ddpctl ddp-coordinator ddp-worker)

if(DDP_PYTHON)
  add_subdirectory(python)
endif()
