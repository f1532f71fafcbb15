#pragma once

#include <memory>
#include <vector>

#include "worker/cuda/program.h"

namespace ddp::cuda {

// The operators that have a kernel.
std::vector<Op> KernelTable();

absl::StatusOr<std::unique_ptr<CudaProgram>> Lower(const Graph& graph, cudnnHandle_t cudnn,
                                                   cublasLtHandle_t cublas);

}  // namespace ddp::cuda
