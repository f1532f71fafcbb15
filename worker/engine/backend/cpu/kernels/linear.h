#pragma once

#include <cstdint>

#include "worker/engine/graph/graph.h"

// Linear layers on all `groups` groups of a micro-batch, which share each weight's load.

namespace ddp::engine::cpu {

// `bias` may be null. The input gradient is the same product with Reversed(dense).
void LinearForward(const Dense& dense, int64_t groups, const float* x, const float* weight,
                   const float* bias, bool relu, float* y);

inline Dense Reversed(const Dense& dense) {
  return {dense.out, dense.in, !dense.transposed, dense.rows};
}

// out[i][j] = the sum over samples of a[sample][i] * b[sample][j]. `a` has its samples in lanes;
// `b` has a row a sample, padded to whole vectors.
void SumOuterProducts(int64_t samples, const float* a, int64_t a_size, const float* b,
                      int64_t b_size, float* out);

// out[i] = the sum over samples of a[sample][i]. The groups lie `pitch` floats apart.
void SumSamples(int64_t groups, int64_t pitch, const float* a, int64_t size, float* out);

}  // namespace ddp::engine::cpu
