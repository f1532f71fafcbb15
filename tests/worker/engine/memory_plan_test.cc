#include "worker/engine/graph/memory_plan.h"

#include <random>

#include "tests/support/helpers.h"

namespace ddp::engine {
namespace {

bool Overlap(Range a, Range b) { return a.first < b.end && b.first < a.end; }

TEST(MemoryPlan, KeepsLiveBuffersApart) {
  std::mt19937 random(3);
  const auto below = [&](int limit) { return static_cast<int64_t>(random() % limit); };
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Lifetime> buffers(30);
    for (Lifetime& buffer : buffers) {
      const int64_t first = below(20);
      buffer = {1 + below(1000), {first, first + 1 + below(8)}};
    }
    const MemoryPlan plan = PlanMemory(buffers);
    const auto place = [&](size_t i) {
      return Range{plan.offsets[i], plan.offsets[i] + buffers[i].floats};
    };
    for (size_t i = 0; i < buffers.size(); ++i) {
      ASSERT_EQ(place(i).first % kAlignment, 0);
      ASSERT_LE(place(i).end, plan.floats);
      for (size_t j = 0; j < i; ++j) {
        ASSERT_FALSE(Overlap(buffers[i].calls, buffers[j].calls) && Overlap(place(i), place(j)));
      }
    }
  }
}

TEST(MemoryPlan, AChainNeedsRoomForTwo) {
  std::vector<Lifetime> chain(10);
  for (int i = 0; i < 10; ++i) chain[i] = {640, {i, i + 2}};
  EXPECT_EQ(PlanMemory(chain).floats, 2 * 640);
}

}  // namespace
}  // namespace ddp::engine
