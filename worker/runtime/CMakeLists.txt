# The GPU library uses this one, so it must not use the job's messages: Protobuf aborts when a
# process registers them twice.
ddp_library(ddp_comm comm HEADERS base SUBFOLDERS shm tcp PUBLIC ddp_os)
set_source_files_properties(comm/all_reduce.cc PROPERTIES COMPILE_OPTIONS -O3)  # It vectorises the sums.

ddp_library(ddp_output output HEADERS protobuf PUBLIC ddp_comm ddp_job PRIVATE nlohmann_json::nlohmann_json)
ddp_library(ddp_checkpoint checkpoint HEADERS protobuf PUBLIC ddp_output)
ddp_library(ddp_elastic elastic HEADERS protobuf PUBLIC ddp_checkpoint ddp_net)
ddp_optimize(-O1 ddp_output ddp_checkpoint ddp_elastic)
