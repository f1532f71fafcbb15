#include "worker/engine/tools/self_test_cases.h"

#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/integers.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/graph/passes.h"
#include "worker/engine/graph/picking.h"

namespace ddp::engine {
namespace {

struct Sliding {
  Axis Over(int64_t size) const {
    Axis axis = {size, 0, kernel, stride, dilation, pad, pad};
    axis.out = (axis.padded() - axis.reach()) / stride + 1;
    return axis;
  }

  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t pad = 0;
  int64_t dilation = 1;
};

Tensor Relu(const Tensor& x) { return Apply(Fn::kRelu, {x}); }

Tensor ConvLayer(TestNetwork& n, const Tensor& x, int64_t channels, Sliding rows, Sliding columns,
                 bool bias = true, int64_t groups = 1) {
  const Shape shape = {channels, x.shape()[1] / groups, rows.kernel, columns.kernel};
  const Tensor weight = n.Weight(shape, Volume(shape) / channels);
  return Conv(n.graph, x, weight, bias ? MaybeTensor(n.Weight({channels}, 16)) : std::nullopt,
              groups, rows.Over(x.shape()[2]), columns.Over(x.shape()[3]));
}

Tensor Pool(TestNetwork& n, const Tensor& x, Sliding rows, Sliding columns) {
  return MaxPool(n.graph, x, rows.Over(x.shape()[2]), columns.Over(x.shape()[3]));
}

Tensor Linear(TestNetwork& n, const Tensor& x, int64_t out) {
  const int64_t in = x.shape().back();
  const Tensor product = MatMul(n.graph, x, MoveAxis(n.Weight({out, in}, in), 0, 1));
  return product + n.Weight({out}, 16);
}

Tensor Perceptron(TestNetwork& n, const Tensor& x) {
  const Tensor hidden = Relu(Linear(n, x, 19));
  return Relu(MatMul(n.graph, hidden, n.Weight({19, 21}, 19)));
}

Tensor NarrowConvolutions(TestNetwork& n, const Tensor& x) {
  const Tensor pooled = Pool(n, Relu(ConvLayer(n, x, 6, {3, 2, 1}, {2})), {3, 2, 1}, {2, 1, 1, 2});
  return Relu(ConvLayer(n, pooled, 5, {2}, {3, 1, 2, 2}));
}

Tensor WideConvolutions(TestNetwork& n, const Tensor& x) {
  Tensor y = ConvLayer(n, x, 24, {3, 1, 1}, {1}, false);
  const Tensor normal = BatchNorm(
      n.graph, y,
      {n.Weight({24}, 1), n.Weight({24}, 1), n.Weight({24}, 1, true), n.Weight({24}, 1, true)},
      {.epsilon = 1e-5F, .momentum = 0.1F});
  y = y + Apply(Fn::kClamp, {normal, 0, 1.5});
  y = Pool(n, Relu(ConvLayer(n, y, 18, {2}, {2}, true, 3)), {3, 2, 1}, {2});
  y = ConvLayer(n, y, 18, {3, 1, 1}, {3, 1, 1}, true, 18);
  return Resample(y, 2, {{{0, 0.75F}, {1, 0.25F}}, {}, {{1, 1}}});
}

// Only at such sizes do the libraries choose the engines that real models get.
Tensor ResidualBlock(TestNetwork& n, const Tensor& x) {
  const Tensor stem = ConvLayer(n, x, 64, {1}, {1});
  const Tensor wide = ConvLayer(n, stem, 64, {3, 1, 1}, {3, 1, 1}, false);
  const Tensor normal = BatchNorm(
      n.graph, wide,
      {n.Weight({64}, 1), n.Weight({64}, 1), n.Weight({64}, 1, true), n.Weight({64}, 1, true)},
      {.epsilon = 1e-5F, .momentum = 0.1F});
  return Mean(Relu(normal + stem), {2, 3});
}

Tensor Attention(TestNetwork& n, const Tensor& x) {
  const int64_t samples = n.graph.samples;
  const Tensor tokens = Apply(Fn::kFloor, {Apply(Fn::kClamp, {x * 3 + 5, 0, 10})});
  const Tensor embedded = Gather(n.Weight({11, 12}, 1), 0, tokens);
  const Tensor start = Broadcast(n.Weight({1, 12}, 1), {samples, 1, 12});
  const Tensor scale = n.Weight({12}, 1);
  const Tensor normal =
      LayerNorm(n.graph, Concat({start, embedded}, 1), 2, scale, n.Weight({12}, 1), {1e-5F});
  const Tensor all = Reshape(MatMul(n.graph, normal, n.Weight({12, 36}, 4)), {samples, 6, 3, 2, 6});
  const auto heads = [&](double which) { return MoveAxis(Gather(all, 2, which), 2, 1); };
  const Tensor scores = Where(Positions(6, 0, 2) < Positions(6, 1, 2), -1e9,
                              MatMul(n.graph, heads(0), MoveAxis(heads(1), -1, -2)));
  const Tensor shares = Softmax(n.graph, scores, 3, false);
  const Tensor mixed = MatMul(n.graph, shares * (0.2 < RandomLike(n.graph, shares)), heads(2));
  return Softmax(n.graph, LayerNorm(n.graph, mixed, 3, {}, {}, {1e-3F, false}), 3, true) * 0.2;
}

// cuDNN fuses these three. Here q, k and v are parts of one projection.
Tensor CausalAttention(TestNetwork& n, const Tensor& x) {
  const int64_t length = x.shape()[1];
  const Tensor all =
      Reshape(MatMul(n.graph, x, n.Weight({5, 48}, 1)), {n.graph.samples, length, 3, 2, 8});
  const auto heads = [&](double which) { return MoveAxis(Gather(all, 2, which), 2, 1); };
  const Tensor scores = MatMul(n.graph, heads(0) * 0.6, MoveAxis(heads(1), -1, -2) * 0.6);
  const Tensor masked = Where(Positions(length, 0, 2) < Positions(length, 1, 2), -1e9, scores);
  return MoveAxis(MatMul(n.graph, Softmax(n.graph, masked, 3, false), heads(2)), 1, 2);
}

Tensor CrossAttention(TestNetwork& n, const Tensor& x) {
  const auto heads = [&](int64_t length) {
    const Tensor all = MatMul(n.graph, Slice(x, 1, 0, length), n.Weight({5, 48}, 1));
    return MoveAxis(Reshape(all, {n.graph.samples, length, 3, 16}), 2, 1);
  };
  const Tensor queries = heads(7);
  const Tensor scores = MatMul(n.graph, queries, MoveAxis(heads(x.shape()[1]), -1, -2)) / 4;
  const Tensor values = heads(x.shape()[1]);
  return MatMul(n.graph, Softmax(n.graph, scores, 3, false), values);
}

// Two heads share each of the keys. The mask comes from the samples, and hides some rows whole.
Tensor MaskedAttention(TestNetwork& n, const Tensor& x) {
  const int64_t samples = n.graph.samples;
  const int64_t length = x.shape()[1];
  const auto heads = [&](int64_t count) {
    const Tensor all = MatMul(n.graph, x, n.Weight({5, 8 * count}, 1));
    const Tensor own = MoveAxis(Reshape(all, {samples, length, count, 1, 8}), 1, 3);
    return Reshape(Broadcast(own, {samples, count, 4 / count, length, 8}), {samples, 4, length, 8});
  };
  const Tensor queries = heads(4);
  const Tensor scores = MatMul(n.graph, queries, MoveAxis(heads(2), -1, -2)) / 3;
  const Tensor signal = Reshape(Slice(x, 2, 0, 1), {samples, 1, 1, length});
  const Tensor limit = Reshape(Slice(x, 2, 1, 1), {samples, 1, length, 1});
  const Tensor shares = Softmax(n.graph, Where(signal < limit, -1e9, scores), 3, false);
  return MatMul(n.graph, shares, heads(2));
}

Tensor Functions(TestNetwork& n, const Tensor& x) {
  const Tensor a = Linear(n, x, 7);
  const Tensor b = Apply(Fn::kAbs, {Linear(n, x, 7)}) + 0.5;
  std::vector<Tensor> parts = {Softplus(a), a / b, Apply(Fn::kSqrt, {b}), Apply(Fn::kLog, {b}),
                               Apply(Fn::kPow, {b, a})};
  for (const Fn fn : {Fn::kTanh, Fn::kErf, Fn::kSigmoid, Fn::kSin, Fn::kRound})
    parts.push_back(Apply(fn, {a}));
  for (const Fn fn : {Fn::kMin, Fn::kFmod, Fn::kNotEqual, Fn::kEqual})
    parts.push_back(Apply(fn, {a, b}));
  return Concat(parts, 1) - Mean(a, {1});
}

// The indices come from the samples alone, so that no rounding can tip them.
Tensor Indices(TestNetwork& n, const Tensor& x) {
  const Tensor top = TopIndices(x, 1, 5, true);
  const Tensor hashed = top * Tensor::List({6364136223846793005}) + 12345;
  const Tensor places = Apply(Fn::kFmod, {Apply(Fn::kShiftRight, {hashed, 33}), 7});
  std::vector<Tensor> parts;
  for (const Fn fn : {Fn::kReplace, Fn::kAdd, Fn::kMul}) {
    const Tensor table = Linear(n, x, 7);
    parts.push_back(ScatterElements(table, 1, places, Linear(n, x, 5), fn));
  }
  parts.push_back(
      ScatterElements(Slice(x, 1, 0, 7), 1, places, GatherElements(x, 1, top), Fn::kMax));
  return Concat(parts, 1);
}

}  // namespace

Tensor TestNetwork::Weight(const Shape& shape, int64_t fan_in, bool statistic) {
  const Parameter& added = parameters.emplace_back(
      Parameter{.shape = shape, .offset = std::ssize(weights), .statistic = statistic});
  for (int64_t i = 0; i < Volume(shape); ++i)
    weights.push_back((2 * Uniform(random) - 1) / std::sqrt(static_cast<float>(fan_in)));
  weights.resize(RoundUp(std::ssize(weights), kAlignment));
  return {graph, graph.AddValue({Volume(shape), Storage::kWeights, added.offset}), added.layout()};
}

std::vector<TestCase> TestCases() {
  return {{"linear", {37}, false, Optimizer::kAdam, Perceptron},
          {"convolution", {3, 11, 9}, true, Optimizer::kSgd, NarrowConvolutions},
          {"wide convolution", {16, 5, 4}, false, Optimizer::kSgd, WideConvolutions},
          {"residual block", {3, 56, 56}, false, Optimizer::kSgd, ResidualBlock, {5, 4}, true},
          {"attention", {5}, true, Optimizer::kAdamW, Attention},
          {"causal attention", {13, 5}, false, Optimizer::kSgd, CausalAttention},
          {"cross attention", {11, 5}, false, Optimizer::kSgd, CrossAttention},
          {"masked attention", {6, 5}, false, Optimizer::kSgd, MaskedAttention},
          {"indices", {9}, false, Optimizer::kSgd, Indices},
          {"functions", {3}, false, Optimizer::kSgd, Functions}};
}

TestNetwork BuildNetwork(const TestCase& test, int64_t samples, Precision precision,
                         FusedAttention fused_attention) {
  TestNetwork n = {
      {.samples = samples, .precision = precision, .fused_attention = fused_attention}};
  const Tensor features = test.layers(n, Load(n.graph, 0, test.input, Element::kFloat));
  const Tensor logits =
      Linear(n, Reshape(features, {samples, features.size() / samples}), kTestClasses);
  std::vector<double> class_weights;
  for (int64_t i = 0; test.bytes && i < kTestClasses; ++i)
    class_weights.push_back(static_cast<double>(1 + i % 3));
  const Tensor stats = CrossEntropy(n.graph, logits, 1, Load(n.graph, 1, {}, Element::kFloat),
                                    class_weights, {test.bytes ? 0.1F : 0, -100, 100});
  FinishWithGradients(n.graph, stats, std::ssize(n.weights));
  return n;
}

}  // namespace ddp::engine
