#pragma once

#include <memory>

#include "worker/cuda/cudnn_graph.h"
#include "worker/graph/graph.h"

namespace ddp::cuda {

struct ConvProblem {
  Op op = Op::kConv;  // Or one of its gradients.
  Window window;

  Precision precision = Precision::kFp32;  // With kBf16, every tensor is bfloat16.
  bool bias = false;                       // These two only with kConv.
  bool relu = false;
};

// A convolution on tensors in the window's layout.
class CudnnConv {
 public:
  static absl::StatusOr<CudnnConv> Plan(cudnnHandle_t handle, const ConvProblem& problem);

  int64_t workspace_bytes() const { return plan_.workspace_bytes; }

  // Each pointer is the forward pass's tensor of that name, or its gradient.
  absl::Status Run(cudnnHandle_t handle, void* input, void* weight, void* bias, void* output,
                   void* workspace) const;

 private:
  std::shared_ptr<Descriptors> descriptors_;
  CudnnPlan plan_;
};

}  // namespace ddp::cuda
