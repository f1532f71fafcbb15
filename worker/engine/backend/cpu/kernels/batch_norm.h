#pragma once

#include "worker/engine/backend/cpu/kernels/elements.h"

// BatchNorm and its gradient each make two passes over a matrix with a column for each channel:
// one for two sums, and one for the result. Either may take the rows a few at a time.
namespace ddp::engine::cpu {

struct BatchNorm {
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t unit = 0;       // Sums start afresh after this many rows.
  int64_t first_row = 0;  // Within its unit.
  bool relu = false;
  float ceiling = 0;
  const float* moments = nullptr;  // The means, then 1 / deviation.
  const float* scale = nullptr;
  const float* bias = nullptr;
};

// Within a unit, calls for the sums may be cut at multiples of this many rows.
inline constexpr int64_t kBatchNormRows = 8;

// The two sums add to the first half of `sums`, which has this many floats a channel.
inline constexpr int64_t kBatchNormSums = 4;

// Of x - pivot, and of its square.
void SumForBatchNorm(const BatchNorm& norm, Elements x, const float* pivot, float* sums);
void ApplyBatchNorm(const BatchNorm& norm, Elements x, Elements y);

// Of dy where the ReLU lets it through, and of that times x - mean.
void SumForBatchNormGradient(const BatchNorm& norm, Elements dy, Elements x, float* sums);
// dx = (dy - level - slope * (x - mean)) * scale / deviation. `trend` has the levels, then the
// slopes.
void ApplyBatchNormGradient(const BatchNorm& norm, Elements dy, Elements x, const float* trend,
                            Elements dx);

}  // namespace ddp::engine::cpu
