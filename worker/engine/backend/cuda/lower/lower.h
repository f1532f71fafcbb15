#pragma once

#include <memory>
#include <vector>

#include "worker/engine/backend/cuda/lower/node_lowering.h"

namespace ddp::engine::cuda {

// The operators that have a kernel.
std::vector<Op> KernelTable();

absl::StatusOr<std::unique_ptr<CudaProgram>> Lower(const Graph& graph, Planners planners);

}  // namespace ddp::engine::cuda
