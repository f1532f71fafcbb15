# What a member of a job needs, be it the engine or a PyTorch script.
ddp_library(ddp_member
  SOURCES checkpoint_file.cc daemon_link.cc output_folder.cc tensorboard.cc
  PUBLIC ddp_collective
  PRIVATE nlohmann_json::nlohmann_json)
