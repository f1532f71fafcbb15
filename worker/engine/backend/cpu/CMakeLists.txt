ddp_library(ddp_cpu_kernels kernels PUBLIC ddp_graph PRIVATE PkgConfig::hwy)
set_target_properties(ddp_cpu_kernels PROPERTIES UNITY_BUILD OFF)  # Each file includes itself.
# Register tiles are arrays of vectors, which SVE's sizeless types do not allow.
target_compile_definitions(ddp_cpu_kernels PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_AVX3_DL|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
if(DDP_SANITIZE STREQUAL thread)
  # A kernel starts no threads, and a call at each of its loads would time the tests out.
  target_compile_options(ddp_cpu_kernels PRIVATE -O2 -fno-sanitize=thread)
elseif(DDP_SANITIZE)
  # These checks keep the tiles out of registers, which makes the kernels twenty times slower.
  target_compile_options(ddp_cpu_kernels PRIVATE
    -O2 -fno-sanitize-address-use-after-scope --param=asan-stack=0
    -fno-sanitize=alignment,null,object-size,pointer-overflow,signed-integer-overflow)
endif()

ddp_library(ddp_cpu . HEADERS base PUBLIC ddp_device PRIVATE ddp_cpu_kernels)
