find_package(GTest REQUIRED)
ddp_optimize(-O1)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS client/*.cc common/*.cc coordinator/*.cc worker/*.cc)
list(FILTER sources EXCLUDE REGEX onnx_node_test)
add_executable(ddp-unit-tests ${sources})
target_link_libraries(ddp-unit-tests PRIVATE
  ddp_client_api ddp_coordinator_core ddp_launch ddp_train ZLIB::ZLIB GTest::gmock_main)
set_target_properties(ddp-unit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(ddp-onnx-node-tests worker/engine/onnx_node_test.cc)
target_link_libraries(ddp-onnx-node-tests PRIVATE ddp_train onnx_protos GTest::gmock_main)
ddp_use_headers(protobuf ddp-unit-tests ddp-onnx-node-tests)
target_compile_definitions(ddp-onnx-node-tests PRIVATE DDP_SOURCE_FOLDER="${PROJECT_SOURCE_DIR}")
set_target_properties(ddp-onnx-node-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_test(NAME OnnxNodes.cpu COMMAND ddp-onnx-node-tests)

include(GoogleTest)
set(seconds 120)
if(DDP_SANITIZE)
  set(seconds 1200)
endif()
gtest_discover_tests(ddp-unit-tests DISCOVERY_MODE PRE_TEST PROPERTIES TIMEOUT ${seconds})

if(DDP_HAS_CUDA)
  add_subdirectory(cuda_stand_in)
endif()
