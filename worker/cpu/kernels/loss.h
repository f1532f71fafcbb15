#pragma once

#include <cstdint>
#include <span>

#include "worker/graph/graph.h"

namespace ddp::cpu {

// The summed loss of one group, whose lanes hold `samples`. `gradient` may be null.
// A logit that is not finite makes the loss NaN.
Totals CrossEntropy(const float* logits, int64_t classes, const int32_t* labels,
                    std::span<const int64_t> samples, float* gradient);

}  // namespace ddp::cpu
