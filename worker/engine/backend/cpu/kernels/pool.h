#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace ddp::engine::cpu {

// Max pooling on one group of samples.
struct LanePool {
  explicit LanePool(const Window& geometry);

  Window window;
  // Where each tap of each output position reads, within a channel. A tap on padding repeats one
  // that is not, which changes no maximum.
  std::vector<int32_t> sources;
  // Whether every input belongs to exactly one window.
  bool tiles_input = false;
};

// `choice` gets the first winning tap's number, or -1 where `relu` blocked the result.
void MaxPoolForward(const LanePool& pool, const float* x, bool relu, float* y, float* choice);

void MaxPoolGradient(const LanePool& pool, const float* dy, const float* choice, float* dx);

}  // namespace ddp::engine::cpu
