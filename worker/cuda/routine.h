#pragma once

#include <memory>

#include "worker/cuda/gpu.h"

namespace ddp::cuda {

// Captures a script as one CUDA graph, whose streams become parallel branches. Every rank must
// record its scripts in the same order, because each is run once, without its update.
absl::StatusOr<std::unique_ptr<Routine>> RecordRoutine(Gpu& gpu, const Script& script);

}  // namespace ddp::cuda
