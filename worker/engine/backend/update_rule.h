#pragma once

#include <cstdint>

#include "worker/engine/graph/function.h"

// Plain data, without padding, that a GPU's kernels read too.
namespace ddp::engine {

enum class Optimizer : int32_t { kSgd, kAdam, kAdamW };

// torch.optim's settings. The gradient is the sums over the BatchStats' weight.
struct UpdateRule {
  Optimizer optimizer;
  int32_t nesterov;
  float momentum;  // Adam's first beta.
  float one_minus_momentum;
  float beta;  // Its second.
  float one_minus_beta;
  float epsilon;
  float largest_norm;  // 0 for no clipping.
  float samples;       // Running statistics change by their sums over this.
  float unused;
};

inline constexpr int32_t kChunkFloats = 4096;

// A part of one parameter. The gradient's norm is summed chunk by chunk, in their order.
struct UpdateChunk {
  int64_t offset;
  int32_t count;
  float learning_rate;
  float weight_decay;
  int32_t is_statistic;
};

// What changes from one launch to the next.
struct StepValues {
  RandomKey key;
  float rate_factor;
  // Adam's 1 - beta1^t, and the root of 1 - beta2^t.
  float first_correction;
  float second_correction;
};

// What a batch's sums are divided by. A batch in which every label is ignored has only zeros.
DDP_EVERYWHERE float DivisorFor(float weight) { return weight > 0 ? weight : 1; }

// torch.nn.utils.clip_grad_norm_'s factor.
DDP_EVERYWHERE float ClipFactor(float largest_norm, float sum_of_squares) {
  const float factor = largest_norm / (sqrtf(sum_of_squares) + 1e-6F);
  return largest_norm == 0 || factor > 1 ? 1 : factor;
}

}  // namespace ddp::engine
