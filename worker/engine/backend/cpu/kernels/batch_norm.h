#pragma once

#include <cstdint>

// BatchNorm and its gradient each make two passes over a matrix with a column for each channel:
// one for two sums, and one for the result. Either may take the rows a few at a time.
namespace ddp::engine::cpu {

struct BatchNorm {
  int64_t rows = 0;
  int64_t channels = 0;
  int64_t unit = 0;  // Sums start afresh after this many rows, so calls may be cut there.
  bool relu = false;
  float ceiling = 0;
  const float* moments = nullptr;  // The means, then 1 / deviation.
  const float* scale = nullptr;
  const float* bias = nullptr;
};

// The two sums add to the first half of `sums`, which has this many floats a channel.
inline constexpr int64_t kBatchNormSums = 4;

// Of x - pivot, and of its square.
void SumForBatchNorm(const BatchNorm& norm, const float* x, const float* pivot, float* sums);
void ApplyBatchNorm(const BatchNorm& norm, const float* x, float* y);

// Of dy where the ReLU lets it through, and of that times x - mean.
void SumForBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x, float* sums);
// dx = (dy - level - slope * (x - mean)) * scale / deviation. `trend` has the levels, then the
// slopes.
void ApplyBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x,
                            const float* trend, float* dx);

}  // namespace ddp::engine::cpu
