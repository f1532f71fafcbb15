#pragma once

#include "worker/engine/backend/cuda/libraries/cudnn_planner.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine::cuda {

// A convolution on tensors in the window's layout.
struct ConvProblem {
  std::string Description() const;

  Op op = Op::kConv;  // Or one of its gradients.
  Window window;
  Precision precision = Precision::kFp32;  // With kBf16, every tensor is bfloat16.
};

// Whether it is a linear layer on each pixel, in sizes that suit cuBLASLt. That needs no copy of a
// tensor in float32, and writes a weight's gradient as float32 in any precision.
bool IsPlainGemm(const Window& window);

absl::StatusOr<const CudnnPlan*> PlanConv(CudnnPlanner& planner, const ConvProblem& problem);

// Each pointer is the forward pass's tensor of that name, or its gradient.
absl::Status RunConv(const CudnnPlan& plan, cudnnHandle_t handle, void* input, void* weight,
                     void* output, void* workspace);

}  // namespace ddp::engine::cuda
