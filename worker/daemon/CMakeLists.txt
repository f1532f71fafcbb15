add_executable(ddp-worker courier.cc daemon.cc device_claim.cc gpu_monitor.cc identity.cc job_site.cc
  landlock.cc main.cc roots.cc runner.cc session.cc trainer_process.cc)
target_link_libraries(ddp-worker PRIVATE ddp_daemon ${CMAKE_DL_LIBS})
add_dependencies(ddp-worker ddp-launcher ddp-trainer)
