#pragma once

#include "worker/engine/backend/cuda/libraries/cudnn_planner.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine::cuda {

// None, unless the loaded cuDNN has a deterministic backward pass for this compute capability.
FusedAttention FusedAttentionOn(int major);

struct AttentionProblem {
  static AttentionProblem Of(const Node& node);
  std::string Description() const;

  Op op = Op::kAttention;  // Or its gradient.
  // The node's views, then its targets, and last its bias if it has one. All are bfloat16.
  std::vector<Strided> tensors;
  AttentionOptions options;
  bool has_bias = false;
};

// cuDNN's flash attention.
class CudnnAttention {
 public:
  static absl::StatusOr<CudnnAttention> Plan(CudnnPlanner& planner, AttentionProblem problem);

  const CudnnPlan* plan() const { return plan_; }
  int64_t workspace_bytes() const { return row_sums_bytes_ + plan_->workspace_bytes; }

  // `tensors` are what the problem's views count from. `seed` is WriteSeed's, for dropout.
  absl::Status Run(cudnnHandle_t handle, const std::vector<void*>& tensors, float* statistics,
                   uint64_t* seed, void* workspace) const;

 private:
  AttentionProblem problem_;
  const CudnnPlan* plan_ = nullptr;
  int64_t row_sums_bytes_ = 0;
};

}  // namespace ddp::engine::cuda
