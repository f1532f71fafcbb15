#pragma once

#include "worker/engine/graph/graph.h"

namespace ddp::engine {

// Beside any score that a model can train with, the exponential of this is exactly 0.
inline constexpr double kHiddenScore = -1e9;

enum class Mask { kNone, kCausal, kOther };

// What a kMap of one function does to the matrices of scores that it reads as input `scores`,
// judged by the values of its constants. Its result is multiplied by `scale` before the softmax.
Mask MaskOf(const Graph& graph, const Node& map, int scores, int64_t rows, int64_t columns,
            double scale);

}  // namespace ddp::engine
