#pragma once

#include <cstdint>
#include <vector>

#include "common/base/range.h"

namespace ddp::engine {

// Buffers start at multiples of this many floats: 256 bytes suit every vector unit and GPU.
inline constexpr int64_t kAlignment = 64;

struct Lifetime {
  int64_t floats = 0;
  Range calls;  // Those during which the buffer holds something. Empty if it is never used.

  void Include(Range more) {
    calls = calls.empty() ? more
                          : Range{std::min(calls.first, more.first), std::max(calls.end, more.end)};
  }
};

struct MemoryPlan {
  std::vector<int64_t> offsets;
  int64_t floats = 0;
};

// Places buffers in one block, so that those alive at the same time do not overlap.
MemoryPlan PlanMemory(const std::vector<Lifetime>& buffers);

}  // namespace ddp::engine
