#pragma once

#include <memory>

#include "worker/engine/backend/cuda/profiler.h"

namespace ddp::engine::cuda {

// Captures a list as one CUDA graph, whose streams become parallel branches. Every rank must
// record its lists in the same order, because each is run once, without its update.
absl::StatusOr<std::unique_ptr<Executable>> RecordExecutable(Gpu& gpu, const CommandList& list,
                                                             Profiler* profiler = nullptr);

}  // namespace ddp::engine::cuda
