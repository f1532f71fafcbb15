set(message_sources)
set(service_sources)
file(GLOB all_protos ddp/v1/*.proto)

function(generate name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/ddp/v1/${name})
  set(outputs ${stem}.pb.cc ${stem}.pb.h)
  set(flags --cpp_out=${CMAKE_CURRENT_BINARY_DIR})
  if(name MATCHES "_service$")
    list(APPEND outputs ${stem}.grpc.pb.cc ${stem}.grpc.pb.h)
    list(APPEND flags --grpc_out=${CMAKE_CURRENT_BINARY_DIR} --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN})
    set(service_sources ${service_sources} ${outputs} PARENT_SCOPE)
  else()
    set(message_sources ${message_sources} ${outputs} PARENT_SCOPE)
  endif()
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} ${flags} ddp/v1/${name}.proto
    DEPENDS ${all_protos})
endfunction()

foreach(name job_spec job cluster trainer worker stored rank model_tools advice parcel token tensorboard
             job_service worker_service)
  generate(${name})
endforeach()

# Two libraries, so that the engine can use the messages without linking gRPC.
add_library(ddp_proto STATIC ${message_sources})
target_include_directories(ddp_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(ddp_proto PUBLIC protobuf::libprotobuf)

add_library(ddp_services STATIC ${service_sources})
target_link_libraries(ddp_services PUBLIC ddp_proto PkgConfig::grpc)

foreach(target ddp_proto ddp_services)
  target_compile_options(${target} PRIVATE -w -O1)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)  # protoc gives each file the same private names.
endforeach()
ddp_optimize(-Og ddp_services)
ddp_use_headers(protobuf ddp_proto)
ddp_use_headers(grpc ddp_services)
