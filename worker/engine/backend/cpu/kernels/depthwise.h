#pragma once

#include "worker/engine/backend/cpu/kernels/gemm.h"

namespace ddp::engine::cpu {

// The two products of product.h, for a convolution in which each channel sees only itself.
// `weights` and the second one's `out` are [channel][tap], and `scratch` is as large.
void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* scratch, float* out);
void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, bool adds, float* scratch, float* out);

}  // namespace ddp::engine::cpu
