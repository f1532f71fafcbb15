ddp_library(ddp_base base HEADERS base
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::time Threads::Threads
  PRIVATE PkgConfig::xxhash)
target_compile_definitions(ddp_base PUBLIC DDP_VERSION="${PROJECT_VERSION}")

ddp_library(ddp_os os HEADERS base PUBLIC ddp_base ${CMAKE_DL_LIBS})

ddp_optimize(-O1)
ddp_library(ddp_net net HEADERS protobuf PUBLIC ddp_os protobuf::libprotobuf)
ddp_library(ddp_job job HEADERS protobuf
  PUBLIC ddp_os ddp_proto
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::yaml)
ddp_library(ddp_auth auth HEADERS protobuf PUBLIC ddp_os ddp_proto OpenSSL::Crypto)
ddp_library(ddp_artifact artifact HEADERS protobuf PUBLIC ddp_auth)
ddp_library(ddp_storage storage HEADERS protobuf
  PUBLIC ddp_auth ddp_job
  PRIVATE Boost::headers PkgConfig::curl PkgConfig::pugixml)
ddp_library(ddp_rpc rpc HEADERS grpc
  PUBLIC ddp_auth ddp_job ddp_net ddp_services absl::synchronization CLI11::CLI11
  PRIVATE PkgConfig::yaml)
ddp_library(ddp_service service HEADERS grpc
  PUBLIC ddp_rpc spdlog::spdlog
  PRIVATE Boost::headers OpenSSL::SSL PkgConfig::systemd)
ddp_optimize(-Og ddp_rpc ddp_service ddp_storage)
