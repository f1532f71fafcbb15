#include "tests/cuda_stand_in/kernel_host.h"

// The very source that nvcc compiles.
#include "worker/cuda/kernels.cu"  // NOLINT(bugprone-suspicious-include)
