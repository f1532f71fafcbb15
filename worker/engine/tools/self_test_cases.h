#pragma once

#include <random>

#include "common/job/schedule.h"
#include "worker/engine/backend/update_rule.h"
#include "worker/engine/graph/parameter.h"
#include "worker/engine/graph/tensor.h"

namespace ddp::engine {

// In [0, 1). The standard library's distributions differ between its versions.
inline float Uniform(std::mt19937& random) { return static_cast<float>(random() >> 8) * 0x1p-24F; }

// A graph under construction, with seeded weights. Of two calls in one list of arguments, compilers
// disagree on which comes first, so at most one may draw weights.
struct TestNetwork {
  Tensor Weight(const Shape& shape, int64_t fan_in, bool statistic = false);

  Graph graph;
  std::vector<Parameter> parameters;
  std::vector<float> weights;
  std::mt19937 random{1};
};

// Small networks of odd sizes that between them use every kernel.
struct TestCase {
  const char* name;
  Shape input;
  bool bytes;
  Optimizer optimizer;
  // From the input to the features that the classifier reads.
  Tensor (*layers)(TestNetwork&, const Tensor&);
  BatchSplit split = {.samples = 19, .micro_batch = 8};
  bool is_large = false;  // Too slow for the probe.
  uint32_t steps = 2;
};

inline constexpr int64_t kTestClasses = 301;

std::vector<TestCase> TestCases();

// With the loss and the gradients. Throws InputError.
TestNetwork BuildNetwork(const TestCase& test, int64_t samples, Precision precision,
                         FusedAttention fused_attention = FusedAttention::kNone);

}  // namespace ddp::engine
