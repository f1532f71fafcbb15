#pragma once

#include <optional>

#include "worker/engine/backend/cpu/kernels/map.h"

namespace ddp::engine::cpu {

// A kAttention or kAttentionGradient node. It takes a head's queries a block at a time, so only
// that block's scores exist. The backward pass computes them again.
class Attention {
 public:
  explicit Attention(const Node& node);

  int64_t scratch_floats() const;
  // `buffers` are the node's inputs, its outputs, and the scratch.
  void Run(RandomKey key, const Elements* buffers) const;

 private:
  class Head;

  // One of the node's formulas, or its gradient, for one row of scores.
  struct RowFormula {
    MapPlan plan;
    std::vector<int> inputs;  // Their numbers in the node's formula, and then in GradientOf.
  };
  std::optional<RowFormula> ForRows(FusedExpr expr, bool gradient) const;

  Node node_;
  bool backward_;
  int first_mask_;  // Among the inputs.
  std::optional<RowFormula> on_scores_, on_shares_, to_scores_, to_shares_;
};

}  // namespace ddp::engine::cpu
