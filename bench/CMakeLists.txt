add_executable(ddp-light-workers light_workers.cc)
target_link_libraries(ddp-light-workers PRIVATE ddp_client)
set_target_properties(ddp-light-workers PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
