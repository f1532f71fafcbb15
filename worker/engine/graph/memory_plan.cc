#include "worker/engine/graph/memory_plan.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace ddp::engine {

// Largest first, each into the lowest gap that fits.
MemoryPlan PlanMemory(const std::vector<Lifetime>& buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](size_t a, size_t b) { return buffers[a].floats > buffers[b].floats; });

  MemoryPlan plan{.offsets = std::vector<int64_t>(buffers.size())};
  std::multimap<int64_t, const Lifetime*> placed;
  for (const size_t index : order) {
    const Lifetime& buffer = buffers[index];
    if (buffer.calls.empty()) continue;
    int64_t offset = 0;
    for (const auto& [start, other] : placed) {
      if (offset + buffer.floats <= start) break;
      if (other->calls.first < buffer.calls.end && buffer.calls.first < other->calls.end) {
        offset = std::max(offset, RoundUp(start + other->floats, kAlignment));
      }
    }
    placed.emplace(offset, &buffer);
    plan.offsets[index] = offset;
    plan.floats = std::max(plan.floats, RoundUp(offset + buffer.floats, kAlignment));
  }
  return plan;
}

}  // namespace ddp::engine
