#include "tests/cuda_stand_in/kernel_host.h"

// The very source that nvcc compiles.
#include "worker/engine/backend/cuda/kernels/kernels.cu"  // NOLINT(bugprone-suspicious-include)
