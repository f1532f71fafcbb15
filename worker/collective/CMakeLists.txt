# What every device's collective stands on.
ddp_library(ddp_collective SOURCES membership.cc sum_tree.cc PUBLIC ddp_common)

ddp_library(ddp_host_collective
  SOURCES doorbell.cc host_group.cc host_sum.cc shared_segment.cc shm_transport.cc tcp_links.cc
          tcp_transport.cc
  PUBLIC ddp_collective)
set_source_files_properties(host_sum.cc PROPERTIES COMPILE_OPTIONS -O3)  # It vectorises the sums.
