ddp_library(ddp_launch
  SOURCES command_output.cc environment.cc running_command.cc work_folder.cc
  PUBLIC ddp_common)

add_executable(ddp-launcher launcher.cc main.cc)
target_link_libraries(ddp-launcher PRIVATE ddp_launch)
