#include <random>

#include "tests/support/helpers.h"
#include "worker/graph/along_axes.h"
#include "worker/graph/loss.h"
#include "worker/graph/passes.h"

namespace ddp {
namespace {

TEST(Strided, AReshapedOrCoalescedViewShowsTheSameElements) {
  std::mt19937 random(1);
  int reshaped = 0;
  for (int round = 0; round < 2000; ++round) {
    Shape shape(1 + random() % 4);
    for (int64_t& size : shape) size = 1 + static_cast<int64_t>(random() % 4);
    Shape order = Sequence(std::ssize(shape));
    std::swap(order[0], order[random() % order.size()]);
    Strided view = Strided::InOrder(shape, order);
    if (random() % 3 == 0)
      view.strides[random() % shape.size()] *= static_cast<int64_t>(random() % 3);
    ASSERT_EQ(Coalesced({view})[0].Offsets(), view.Offsets());
    int64_t first = 1 + static_cast<int64_t>(random() % view.size());
    while (view.size() % first != 0) --first;
    if (const std::optional<Strided> other = view.Reshaped({first, 1, view.size() / first})) {
      ASSERT_EQ(other->Offsets(), view.Offsets());
      ++reshaped;
    }
  }
  EXPECT_GT(reshaped, 1000);
}

// Kernels keep a formula in arrays of fixed sizes.
TEST(Formula, AGradientStaysWithinTheKernelsLimits) {
  std::mt19937 random(2);
  for (int round = 0; round < 3000; ++round) {
    Formula formula;
    for (int i = 0; i < kMostFusedInputs; ++i) formula.Input(i);
    const auto any = static_cast<Fn>(static_cast<int>(Fn::kRelu) +
                                     random() % (static_cast<int>(Fn::kCount) - 3));
    while (formula.steps.size() < kMostFusedSteps) {
      const int last = static_cast<int>(formula.steps.size()) - 1;
      formula.results = {formula.Add(any, last, static_cast<int>(random() % last),
                                     static_cast<int>(random() % last))};
    }
    Formula gradient = GradientOf(formula, std::vector<bool>(kMostFusedInputs, true));
    std::erase(gradient.results, -1);
    ASSERT_LE(gradient.Prune().size(), kMostFormulaInputs);
    ASSERT_LE(gradient.steps.size(), kMostFormulaSteps);
    for (const int used : gradient.Registers()) ASSERT_LT(used, kMostRegisters);
  }
}

// Two layers of 64 × 64. The first one's weight lies behind the second's.
Graph TwoLayers(int64_t trained_size) {
  Graph graph = {.samples = 1};
  Tensor x = Load(graph, 0, {64}, Element::kFloat);
  for (const int64_t offset : {4096, 0}) {
    const Tensor weight(graph, graph.AddValue({4096, Storage::kWeights, offset}),
                        Strided::Contiguous({64, 64}));
    x = MatMul(graph, x, weight);
    x = x * Apply(Fn::kSigmoid, {x * 1.7}) + 1;
  }
  FinishWithGradients(graph, SquaredError(x, 0), trained_size);
  return graph;
}

TEST(Passes, AFrozenLayerCostsNoGradientWork) {
  EXPECT_EQ(MultiplyAdds(TwoLayers(8192)), 5 * 4096);
  EXPECT_EQ(MultiplyAdds(TwoLayers(4096)), 3 * 4096);
  EXPECT_EQ(TwoLayers(4096).sums_size, 4096 + kTotalsSize);
}

TEST(Passes, AnActivationAndItsGradientAreOneNodeEach) {
  const std::vector<Node> nodes = TwoLayers(8192).nodes;
  EXPECT_EQ(std::count_if(nodes.begin(), nodes.end(),
                          [](const Node& node) { return node.op == Op::kMap; }),
            4);
}

}  // namespace
}  // namespace ddp
