ddp_library(ddp_train
  SOURCES checkpoint.cc checkpoint_writer.cc inspect.cc journal.cc objective.cc open_device.cc
          optimizer.cc  replica.cc replica_plan.cc roll_call.cc safetensors.cc
          score.cc scoring.cc self_test.cc self_test_cases.cc state_sync.cc step_script.cc
          trainer.cc trainer_evaluation.cc workload.cc workload_math.cc
  PUBLIC ddp_device ddp_member
  PRIVATE ddp_cpu nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_executable(ddp-trainer  main.cc supervised.cc)
target_link_libraries(ddp-trainer PRIVATE ddp_train)
