#pragma once

#include "worker/engine/backend/cpu/kernels/gemm.h"

namespace ddp::engine::cpu {

// The two products of gemm.h, for a convolution in which each channel sees only itself. `weights`
// and `totals` are [tap][channel], and the second one adds to `totals`.
void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* out);
void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, float* totals);

}  // namespace ddp::engine::cpu
