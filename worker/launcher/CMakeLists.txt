ddp_optimize(-Og)

ddp_library(ddp_launch . HEADERS protobuf PUBLIC ddp_job ddp_net)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS sitecustomize.py)
file(READ sitecustomize.py hook)
file(CONFIGURE OUTPUT sitecustomize.inc @ONLY CONTENT "R\"python(@hook@)python\"\n")
target_include_directories(ddp_launch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_executable(ddp-launcher main.cc)
target_link_libraries(ddp-launcher PRIVATE ddp_launch)
ddp_use_headers(protobuf ddp-launcher)
