ddp_library(ddp_cpu_kernels
  SOURCES kernels/conv.cc kernels/elementwise.cc kernels/layout.cc kernels/linear.cc
          kernels/loss.cc kernels/pool.cc kernels/sgd.cc kernels/vector_unit.cc
  PUBLIC ddp_common
  PRIVATE PkgConfig::hwy)
# Register tiles are arrays of vectors, which SVE's sizeless types do not allow.
target_compile_definitions(ddp_cpu_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

ddp_library(ddp_cpu
  SOURCES cpu_device.cc lower.cc lower_conv.cc lower_linear.cc onednn.cc program.cc
          program_builder.cc thread_team.cc
  PUBLIC ddp_device
  PRIVATE ddp_cpu_kernels ddp_host_collective ${DNNL_LIBRARY} OpenMP::OpenMP_CXX)
