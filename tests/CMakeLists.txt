find_package(GTest REQUIRED)

add_executable(ddp-unit-tests
  client/comparison_test.cc
  client/describe_test.cc
  common/job_file_test.cc
  common/sampler_test.cc
  common/system_test.cc
  common/text_test.cc
  coordinator/bottleneck_test.cc
  coordinator/cluster_test.cc
  coordinator/simulation_test.cc
  worker/host_group_test.cc
  worker/host_sum_test.cc
  worker/launcher_test.cc
  worker/data_fuzz_test.cc
  worker/data_test.cc
  worker/graph_test.cc
  worker/memory_plan_test.cc
  worker/step_script_test.cc)
target_link_libraries(ddp-unit-tests PRIVATE
  ddp_client ddp_cluster ddp_launch ddp_train ddp_host_collective ZLIB::ZLIB GTest::gmock_main)
target_compile_options(ddp-unit-tests PRIVATE $<$<CONFIG:Release>:-O1>)
set_target_properties(ddp-unit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(ddp-onnx-node-tests worker/onnx_node_test.cc)
target_link_libraries(ddp-onnx-node-tests PRIVATE ddp_train onnx_protos GTest::gmock_main)
target_compile_options(ddp-onnx-node-tests PRIVATE $<$<CONFIG:Release>:-O1>)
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
