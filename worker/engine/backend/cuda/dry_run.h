#pragma once

#include "worker/engine/backend/cuda_plugin.h"

namespace ddp::engine::cuda {

// Has cuDNN plan the graphs' convolutions, and NVRTC compile their generated kernels, for a GPU
// that need not be here.
absl::StatusOr<GpuPlan> DryRun(const std::string& gpu, const GraphsFor& graphs);

}  // namespace ddp::engine::cuda
