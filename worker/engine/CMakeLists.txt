if(DDP_SANITIZE)
  add_compile_options(-O1)  # Only the engine runs for long enough to repay it.
endif()

ddp_library(ddp_graph graph HEADERS base PUBLIC ddp_base)
ddp_library(ddp_onnx onnx HEADERS protobuf PUBLIC ddp_graph ddp_os PRIVATE onnx_protos)
ddp_library(ddp_data data HEADERS protobuf PUBLIC ddp_job PRIVATE nlohmann_json::nlohmann_json ZLIB::ZLIB JPEG::JPEG PNG::PNG PkgConfig::minizip PkgConfig::webp)
set_source_files_properties(data/dataset.cc data/image_transform.cc PROPERTIES COMPILE_OPTIONS -O3)
add_subdirectory(backend)
ddp_library(ddp_workload workload HEADERS protobuf
  PUBLIC ddp_data ddp_device ddp_onnx
  PRIVATE ddp_checkpoint nlohmann_json::nlohmann_json)
ddp_library(ddp_parallel parallel HEADERS protobuf PUBLIC ddp_workload)
ddp_library(ddp_train train HEADERS protobuf PUBLIC ddp_backend ddp_elastic ddp_parallel)
ddp_library(ddp_tools tools HEADERS protobuf PUBLIC ddp_train)

add_executable(ddp-trainer main.cc)
target_link_libraries(ddp-trainer PRIVATE ddp_tools)
ddp_use_headers(protobuf ddp-trainer)
ddp_optimize(-O1 ddp_graph ddp_onnx ddp_workload ddp_parallel ddp_train)
ddp_optimize(-Og ddp_tools ddp-trainer)
