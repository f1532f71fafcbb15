ddp_library(ddp_train
  SOURCES checkpoint.cc checkpoint_writer.cc journal.cc open_device.cc output_folder.cc replica.cc
          roll_call.cc safetensors.cc self_test.cc state_sync.cc step_script.cc trainer.cc
          workload.cc
  PUBLIC ddp_device
  PRIVATE ddp_cpu nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})

add_executable(ddp-trainer daemon_link.cc main.cc supervised.cc)
target_link_libraries(ddp-trainer PRIVATE ddp_train)
