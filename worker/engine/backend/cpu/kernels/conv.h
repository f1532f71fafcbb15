#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace ddp::engine::cpu {

// A convolution as a matrix product whose operand is read through two tables, which take care of
// every stride and dilation. Kernels work on one group of samples, with the padding in memory.
struct LaneConv {
  explicit LaneConv(const Window& window);

  int64_t out_channels;
  int64_t padded_floats;  // Of one group's input.
  // x[origins[position] + taps[k]] is what weight k of a channel meets at an output position.
  std::vector<int32_t> origins;
  std::vector<int32_t> taps;
};

// `bias` may be null.
void ConvForward(const LaneConv& conv, const float* x, const float* weight, const float* bias,
                 bool relu, float* y);

// `scratch` holds kConvScratchVectors vectors an output channel.
inline constexpr int64_t kConvScratchVectors = 4;
void ConvInputGradient(const LaneConv& conv, const float* dy, const float* weight, float* scratch,
                       float* dx);

// Keeps a vector of partial sums for each weight, then for each bias. It sets them if it `starts`,
// and otherwise adds to them.
void ConvWeightGradient(const LaneConv& conv, const float* x, const float* dy, bool starts,
                        float* partial_sums);

}  // namespace ddp::engine::cpu
