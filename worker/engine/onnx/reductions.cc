// Import rules for the operators that combine many elements into one, losses among them.

#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

using Reducer = Tensor (*)(const Tensor&, const Shape& axes);

// Those that tie share the gradient evenly.
Tensor Extreme(Fn fn, const Tensor& x, const Shape& axes) {
  Tensor best = Combine(fn, x, axes);
  if (x.known || x.type != Element::kFloat) return best;
  const Tensor wins = Equal(x, best);
  return Surrogate(best, Sum(Where(wins, x, 0), axes) / Sum(wins, axes));
}

Tensor Largest(const Tensor& x, const Shape& axes) { return Extreme(Fn::kMax, x, axes); }
Tensor Smallest(const Tensor& x, const Shape& axes) { return Extreme(Fn::kMin, x, axes); }
Tensor Product(const Tensor& x, const Shape& axes) { return Combine(Fn::kMul, x, axes); }
Tensor SumOfSquares(const Tensor& x, const Shape& axes) { return Sum(x * x, axes); }
Tensor L1(const Tensor& x, const Shape& axes) { return Sum(Apply(Fn::kAbs, {x}), axes); }
Tensor L2(const Tensor& x, const Shape& axes) { return Apply(Fn::kSqrt, {SumOfSquares(x, axes)}); }
Tensor LogSum(const Tensor& x, const Shape& axes) { return Apply(Fn::kLog, {Sum(x, axes)}); }

Tensor LogSumExp(const Tensor& x, const Shape& axes) {
  const Tensor top = Detach(Combine(Fn::kMax, x, axes));
  const Tensor shift = Where(Apply(Fn::kAbs, {top}) < INFINITY, top, 0);
  return LogSum(Apply(Fn::kExp, {x - shift}), axes) + shift;
}

Tensor Dropping(const Importer& in, const Tensor& x, const Shape& axes) {
  if (in.Int("keepdims", 1) != 0) return x;
  Shape shape = x.shape();
  for (const int64_t axis : axes) shape[axis] = -1;
  std::erase(shape, -1);
  return Reshape(x, shape);
}

ImportRule Reduce(Reducer reducer) {
  return [reducer](Importer& in) {
    Shape axes = AxesOf(in.Setting(1, "axes").value_or(Shape()), in[0].rank());
    if (axes.empty() && in.Int("noop_with_empty_axes", 0) == 0) axes = Sequence(in[0].rank());
    return Dropping(in, reducer(in[0], axes), axes);
  };
}

ImportRule GlobalPool(Reducer reducer) {
  return [reducer](Importer& in) {
    Shape axes = Sequence(in[0].rank());
    std::erase_if(axes, [](int64_t axis) { return axis < 2; });
    return reducer(in[0], axes);
  };
}

ImportRule Arg(bool largest) {
  return [largest](Importer& in) {
    const Tensor& x = in[0];
    const int64_t axis = in.AxisOr(0);
    const bool last = in.Int("select_last_index", 0) != 0;
    const int64_t end = x.shape()[axis] - 1;
    const Tensor found = TopIndices(last ? Slice(x, axis, end, end + 1, -1) : x, axis, 1, largest);
    return Dropping(in, last ? static_cast<double>(end) - found : found, {axis});
  };
}

Tensor NegativeLogLikelihood(const Importer& in, const Tensor& log_probabilities) {
  const Tensor& labels = in[1];
  Require(labels.rank() >= 1, "it needs a batch of labels.");
  const Tensor counted =
      in.Attribute("ignore_index") == nullptr
          ? Broadcast(1, labels.shape())
          : Apply(Fn::kNotEqual, {labels, static_cast<double>(in.Int("ignore_index", 0))});
  const Tensor classes = Where(counted, labels, 0);
  Shape column = labels.shape();
  column.insert(column.begin() + 1, 1);
  const Tensor weights = in.Has(2) ? counted * Gather(in[2], 0, classes) : counted;
  const Tensor picked = GatherElements(log_probabilities, 1, Reshape(classes, column));
  Tensor losses = Where(counted, 0 - Reshape(picked, labels.shape()) * weights, 0);
  const std::string reduction = in.Text("reduction", "mean");
  if (reduction == "none") return losses;
  const Shape axes = Sequence(labels.rank());
  if (reduction == "sum") return Reshape(Sum(losses, axes), {});
  const Tensor divisor = Sum(weights, axes);
  Tensor mean = Reshape(Sum(losses, axes) / divisor, {});
  if (!mean.known && !divisor.known) in.graph().divisors[mean.value] = Packed(in.graph(), divisor);
  return mean;
}

Tensors SoftmaxCrossEntropy(Importer& in) {
  const Tensor logs = Softmax(in.graph(), in[0], Position(1, in[0].rank()), true);
  return {NegativeLogLikelihood(in, logs), logs};
}

}  // namespace

ImportRules ReductionRules() {
  return {
      {"ArgMax", Arg(true)},
      {"ArgMin", Arg(false)},
      {"GlobalAveragePool", GlobalPool(Mean)},
      {"GlobalMaxPool", GlobalPool(Largest)},
      {"NegativeLogLikelihoodLoss", [](Importer& in) { return NegativeLogLikelihood(in, in[0]); }},
      {"ReduceL1", Reduce(L1)},
      {"ReduceL2", Reduce(L2)},
      {"ReduceLogSum", Reduce(LogSum)},
      {"ReduceLogSumExp", Reduce(LogSumExp)},
      {"ReduceMax", Reduce(Largest)},
      {"ReduceMean", Reduce(Mean)},
      {"ReduceMin", Reduce(Smallest)},
      {"ReduceProd", Reduce(Product)},
      {"ReduceSum", Reduce(Sum)},
      {"ReduceSumSquare", Reduce(SumOfSquares)},
      {"SoftmaxCrossEntropyLoss", SoftmaxCrossEntropy}};
}

}  // namespace ddp::engine
