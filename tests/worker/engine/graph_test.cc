#include <random>

#include "tests/support/helpers.h"
#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/passes.h"

namespace ddp::engine {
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

TEST(Strided, AViewThroughACopyShowsTheSameElements) {
  std::mt19937 random(3);
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const auto random_view = [&] {
    Strided view = {.offset = below(5)};
    for (int64_t axes = 1 + below(3); axes > 0; --axes) {
      view.shape.push_back(1 + below(6));
      view.strides.push_back(below(13));
    }
    return view;
  };
  int found = 0;
  for (int round = 0; round < 20000; ++round) {
    const Strided source = random_view();
    const Strided view = random_view();
    std::vector<int64_t> expected = view.Offsets();
    if (expected.back() >= source.size()) continue;
    const std::vector<int64_t> copied = source.Offsets();
    for (int64_t& offset : expected) offset = copied[offset];
    if (const std::optional<Strided> direct = view.Through(source)) {
      ASSERT_EQ(direct->Offsets(), expected);
      ++found;
    }
  }
  EXPECT_GT(found, 1000);
}

// Kernels keep a formula in arrays of fixed sizes.
TEST(FusedExpr, AGradientStaysWithinTheKernelsLimits) {
  std::mt19937 random(2);
  for (int round = 0; round < 3000; ++round) {
    FusedExpr expr;
    for (int i = 0; i < kMaxFusedInputs; ++i) expr.Input(i);
    const auto any = static_cast<Fn>(static_cast<int>(Fn::kRelu) +
                                     random() % (static_cast<int>(Fn::kCount) - 3));
    while (expr.steps.size() < kMaxFusedSteps) {
      const int last = static_cast<int>(expr.steps.size()) - 1;
      expr.results = {expr.Add(any, last, static_cast<int>(random() % last),
                               static_cast<int>(random() % last))};
    }
    FusedExpr gradient = GradientOf(expr, std::vector<bool>(kMaxFusedInputs, true));
    std::erase(gradient.results, -1);
    ASSERT_LE(gradient.Prune().size(), kMaxExprInputs);
    ASSERT_LE(gradient.steps.size(), kMaxExprSteps);
    for (const int used : gradient.Registers()) ASSERT_LT(used, kMaxRegisters);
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
  EXPECT_EQ(TwoLayers(4096).sums_size, 4096 + kStatsSize);
}

TEST(Passes, AnActivationAndItsGradientAreOneNodeEach) {
  const std::vector<Node> nodes = TwoLayers(8192).nodes;
  EXPECT_EQ(std::count_if(nodes.begin(), nodes.end(),
                          [](const Node& node) { return node.op == Op::kMap; }),
            4);
}

// Two projections around causal attention, as the exporters write it.
Graph AttentionLayer(FusedAttention fused) {
  Graph graph = {.samples = 3, .fused_attention = fused};
  const auto project = [&](const Tensor& x, int64_t out, int64_t offset) {
    return MatMul(graph, x,
                  {graph, graph.AddValue({16 * out, Storage::kWeights, offset}),
                   Strided::Contiguous({16, out})});
  };
  const Tensor all = project(Load(graph, 0, {40, 16}, Element::kFloat), 48, 0);
  const auto heads = [&](int64_t which) {
    return MoveAxis(Reshape(Slice(all, 2, 16 * which, 16), {3, 40, 2, 8}), 2, 1);
  };
  const Tensor keys = Reshape(MoveAxis(Reshape(heads(1), {6, 40, 8}), 1, 2), {3, 2, 8, 40});
  const Tensor mask = Where(Positions(40, 0, 2) < Positions(40, 1, 2), -INFINITY, 0);
  const Tensor scores = MatMul(graph, heads(0) * 0.5, keys * 0.5) + mask;
  const Tensor y = MatMul(graph, Softmax(graph, scores, 3, false), heads(2));
  FinishWithGradients(
      graph, SquaredError(project(Reshape(MoveAxis(y, 1, 2), {3, 40, 16}), 16, 768), 0), 1024);
  return graph;
}

TEST(Passes, FusedAttentionNeedsNoCopyBetweenItsProjections) {
  const Graph graph = AttentionLayer(FusedAttention::kCudnn);
  std::vector<Op> ops;
  for (const Node& node : graph.nodes) ops.push_back(node.op);
  using ::testing::ElementsAre;
  EXPECT_THAT(std::vector(ops.begin(), ops.begin() + 4),
              ElementsAre(Op::kLoad, Op::kLinear, Op::kAttention, Op::kLinear));
  EXPECT_THAT(
      std::vector(ops.end() - 3, ops.end()),
      ElementsAre(Op::kLinearInputGradient, Op::kAttentionGradient, Op::kLinearWeightGradient));
  EXPECT_EQ(graph.nodes[2].attention, (AttentionOptions{0.25F, true}));
  EXPECT_LT(graph.constants.size(), 40 * 40);
  EXPECT_EQ(MultiplyAdds(graph), MultiplyAdds(AttentionLayer(FusedAttention::kNone)));
}

}  // namespace
}  // namespace ddp::engine
