# The state machine. It needs the services' messages, but nothing of gRPC.
ddp_library(ddp_cluster
  SOURCES bottleneck.cc cluster.cc job_commands.cc job_generations.cc job_run.cc
          placement.cc scheduler.cc
  PUBLIC ddp_common ddp_services)

add_executable(ddp-coordinator
  client_services.cc http_server.cc hub.cc main.cc server.cc store.cc worker_gateway.cc)
target_link_libraries(ddp-coordinator PRIVATE
  ddp_cluster ddp_rpc ${GRPC_REFLECTION_LIBRARY} CLI11::CLI11 PkgConfig::httplib spdlog::spdlog
  SQLite::SQLite3)
