add_executable(ddp-worker daemon.cc device_claim.cc gpu_monitor.cc identity.cc main.cc runner.cc session.cc
  trainer_process.cc)
target_link_libraries(ddp-worker PRIVATE ddp_rpc CLI11::CLI11 spdlog::spdlog ${CMAKE_DL_LIBS})
add_dependencies(ddp-worker ddp-launcher ddp-trainer)
