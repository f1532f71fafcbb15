ddp_optimize(-O1)

# The state machine. It needs the services' messages, but nothing of gRPC.
ddp_library(ddp_coordinator_core core HEADERS protobuf PUBLIC ddp_job ddp_net ddp_services)
ddp_library(ddp_coordinator_store store HEADERS protobuf PUBLIC ddp_coordinator_core ddp_artifact PRIVATE SQLite::SQLite3)
ddp_library(ddp_coordinator_host host HEADERS protobuf PUBLIC ddp_coordinator_store ddp_service)
ddp_library(ddp_coordinator_rpc rpc HEADERS grpc PUBLIC ddp_coordinator_host)
ddp_library(ddp_coordinator_http http HEADERS protobuf
  PUBLIC ddp_coordinator_host
  PRIVATE ${PROMETHEUS_LIBRARY} nlohmann_json::nlohmann_json)

file(GLOB dashboard_files CONFIGURE_DEPENDS http/dashboard/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${dashboard_files})
set(cases)
foreach(path IN LISTS dashboard_files)
  cmake_path(GET path FILENAME name)
  file(READ ${path} content)
  string(APPEND cases "  if (name == \"${name}\") return R\"dashboard(${content})dashboard\";\n")
endforeach()
file(CONFIGURE OUTPUT dashboard.cc @ONLY CONTENT [[
#include <absl/strings/string_view.h>
namespace ddp::coordinator {
absl::string_view DashboardFile(absl::string_view name) {
@cases@  return {};
}
}
]])

target_sources(ddp_coordinator_http PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/dashboard.cc)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/dashboard.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_executable(ddp-coordinator listeners.cc main.cc server.cc)
target_link_libraries(ddp-coordinator PRIVATE
  ddp_coordinator_http ddp_coordinator_rpc ${GRPC_REFLECTION_LIBRARY})
ddp_use_headers(grpc ddp-coordinator)
ddp_optimize(-Og ddp_coordinator_rpc ddp-coordinator)
