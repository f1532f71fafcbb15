find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_path(DLPACK_INCLUDE dlpack/dlpack.h REQUIRED)

# With links to the Python files beside it, build/python/ is importable as it is.
set(package ${PROJECT_BINARY_DIR}/python/ddpctl)
file(GLOB python_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/ddpctl ddpctl/*.py)
file(MAKE_DIRECTORY ${package})
foreach(name ${python_files})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/ddpctl/${name} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)

file(GLOB sources CONFIGURE_DEPENDS native/*.cc)
pybind11_add_module(_core NO_EXTRAS ${sources})
target_include_directories(_core SYSTEM PRIVATE ${DLPACK_INCLUDE})
target_link_libraries(_core PRIVATE ddp_elastic)
# PyTorch has a Protobuf of its own, which ours must not meet.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})

install(TARGETS _core DESTINATION ddpctl COMPONENT wheel EXCLUDE_FROM_ALL)
install(TARGETS ddpctl ddp-coordinator ddp-launcher ddp-trainer ddp-worker
        DESTINATION ddpctl/bin COMPONENT wheel EXCLUDE_FROM_ALL)
if(DDP_HAS_CUDA)
  install(FILES ${PROJECT_BINARY_DIR}/lib/libddp_cuda.so DESTINATION ddpctl/lib COMPONENT wheel EXCLUDE_FROM_ALL)
endif()

# The same module for the Python of another host, which scripts/gpu-check takes there.
if(DDP_BUNDLE_PYTHON)
  execute_process(COMMAND ${DDP_BUNDLE_PYTHON} -c "import sysconfig; print(sysconfig.get_path('include'), end='')"
                  OUTPUT_VARIABLE bundle_headers COMMAND_ERROR_IS_FATAL ANY)
  add_library(ddp_bundled_core MODULE EXCLUDE_FROM_ALL ${sources})
  target_include_directories(ddp_bundled_core SYSTEM PRIVATE ${bundle_headers} ${DLPACK_INCLUDE})
  target_link_libraries(ddp_bundled_core PRIVATE ddp_elastic pybind11::headers)
  target_link_options(ddp_bundled_core PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(ddp_bundled_core PROPERTIES PREFIX "" OUTPUT_NAME _core
    CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bundle)
endif()
