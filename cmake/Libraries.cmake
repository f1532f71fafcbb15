# Most of a file's time goes into the libraries' headers, so three sets of them are precompiled.
set(base_headers <algorithm> <chrono> <deque> <filesystem> <functional> <map> <memory> <mutex>
    <numeric> <optional> <set> <span> <string> <thread> <variant> <vector>
    <absl/status/statusor.h> <absl/strings/str_cat.h> <absl/strings/str_format.h>
    <absl/strings/str_join.h> <absl/strings/str_split.h>)
set(protobuf_headers ${base_headers} <google/protobuf/extension_set.h>
    <google/protobuf/generated_message_reflection.h> <google/protobuf/map_entry.h>
    <google/protobuf/map_field_inl.h> <google/protobuf/message.h> <google/protobuf/wire_format.h>)
set(grpc_headers ${protobuf_headers} <grpcpp/grpcpp.h> <grpcpp/impl/codegen/proto_utils.h>)
file(CONFIGURE OUTPUT empty.cc CONTENT "")
foreach(set base protobuf grpc)
  add_library(ddp_${set}_headers OBJECT ${PROJECT_BINARY_DIR}/empty.cc)
  target_precompile_headers(ddp_${set}_headers PRIVATE ${${set}_headers})
  set_target_properties(ddp_${set}_headers PROPERTIES UNITY_BUILD OFF)
endforeach()
target_link_libraries(ddp_grpc_headers PRIVATE PkgConfig::grpc)

# ddp_use_headers(base|protobuf|grpc TARGET...)
function(ddp_use_headers set)
  foreach(target IN LISTS ARGN)
    target_precompile_headers(${target} REUSE_FROM ddp_${set}_headers)
    # GCC takes them only with the flag that they were compiled with.
    target_compile_options(${target} PRIVATE $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:-fPIC>)
  endforeach()
endfunction()

# ddp_optimize(LEVEL [TARGET...]) lowers the optimization of some targets, or of the rest of a folder,
# so that they compile sooner. -O1 suits code that touches no tensor's elements, and -Og code that
# mostly waits.
function(ddp_optimize level)
  if(NOT ARGN)
    add_compile_options($<$<CONFIG:Release>:${level}>)
  endif()
  foreach(target IN LISTS ARGN)
    target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:${level}>)
  endforeach()
endfunction()

# ddp_library(name FOLDER [HEADERS set] [SUBFOLDERS ...] [PUBLIC ...] [PRIVATE ...]) makes a static library of a
# folder's files, without its main.cc. Headers are included by their path from the repository's root.
function(ddp_library name folder)
  cmake_parse_arguments(ARG "" "HEADERS" "SUBFOLDERS;PUBLIC;PRIVATE" ${ARGN})
  set(sources)
  foreach(subfolder . ${ARG_SUBFOLDERS})
    cmake_path(SET path NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/${folder}/${subfolder}/)
    file(GLOB found CONFIGURE_DEPENDS ${path}*.cc)
    list(REMOVE_ITEM found ${path}main.cc)
    list(APPEND sources ${found})
  endforeach()
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  if(ARG_HEADERS)
    ddp_use_headers(${ARG_HEADERS} ${name})
  endif()
endfunction()
