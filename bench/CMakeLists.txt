set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(ddp-light-workers light_workers.cc)
target_link_libraries(ddp-light-workers PRIVATE ddp_client_api)
ddp_use_headers(grpc ddp-light-workers)

add_executable(ddp-exact-sum exact_sum.cc)
target_link_libraries(ddp-exact-sum PRIVATE ddp_parallel ddp_cpu)
ddp_use_headers(protobuf ddp-exact-sum)

add_executable(ddp-limits limits.cc)
target_link_libraries(ddp-limits PRIVATE ddp_os PkgConfig::hwy)
target_compile_definitions(ddp-limits PRIVATE $<TARGET_PROPERTY:ddp_cpu_kernels,COMPILE_DEFINITIONS>)

pkg_check_modules(mpi IMPORTED_TARGET ompi-c)
if(mpi_FOUND)
  add_executable(ddp-mpi-sum mpi_sum.cc)
  target_link_libraries(ddp-mpi-sum PRIVATE ddp_os PkgConfig::mpi)
  target_compile_definitions(ddp-mpi-sum PRIVATE OMPI_SKIP_MPICXX)
endif()
