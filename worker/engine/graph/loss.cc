#include "worker/engine/graph/loss.h"

#include "worker/engine/graph/along_axes.h"

namespace ddp::engine {
namespace {

Tensor Total(const Tensor& x) { return Sum(x, Sequence(x.rank())); }

Tensor StatsOf(std::vector<Tensor> leading) {
  leading.resize(kStatsSize, 0);
  for (Tensor& number : leading) number = Reshape(number.As(Element::kFloat), {1});
  return Concat(leading, 0);
}

}  // namespace

bool FitsLabels(Shape logits, int64_t class_axis, const Shape& labels) {
  logits.erase(logits.begin() + class_axis);
  return WithoutOnes(logits) == WithoutOnes(labels);
}

Shape ClassAxes(const Shape& logits, const Shape& labels) {
  const int64_t last = std::ssize(logits) - 1;
  // Sequences mostly have their classes last, and images first.
  Shape axes = last < 1 ? Shape() : last == 1 ? Shape{1} : last == 2 ? Shape{2, 1} : Shape{1, last};
  std::erase_if(axes, [&](int64_t axis) { return !FitsLabels(logits, axis, labels); });
  return axes;
}

Tensor Flattened(std::vector<Tensor> outputs) {
  for (Tensor& output : outputs) output = Reshape(output.As(Element::kFloat), {output.size()});
  outputs.push_back(Broadcast(0, {kStatsSize}));
  return Concat(outputs, 0);
}

Tensor CrossEntropy(Graph& graph, const Tensor& logits, int64_t class_axis, const Tensor& labels,
                    const std::vector<double>& class_weights, CrossEntropyOptions options) {
  const int64_t classes = logits.shape()[class_axis];
  const ValueId weights = class_weights.empty()
                              ? kNoValue
                              : graph.AddConstants({class_weights.begin(), class_weights.end()});
  const Node node = {
      .op = Op::kCrossEntropy,
      .inputs = {Packed(graph, MoveAxis(logits, class_axis, -1)), Packed(graph, labels), weights},
      .slab = {labels.size(), classes},
      .loss = options};
  return {graph, Emit(graph, node, {kStatsSize, 0})[0], Strided::Contiguous({kStatsSize})};
}

Tensor SquaredError(const Tensor& outputs, const Tensor& targets) {
  const Tensor error = outputs - targets;
  return StatsOf({Total(error * error), static_cast<double>(error.size())});
}

Tensor BinaryCrossEntropy(const Tensor& logits, const Tensor& targets) {
  const auto count = static_cast<double>(logits.size());
  return StatsOf({Total(Softplus(logits) - logits * targets), count, count,
                  Total(Equal(0 < logits, 0.5 < targets))});
}

// The mean over nothing is NaN, and must add nothing.
Tensor OwnLoss(const Tensor& mean, const Tensor& count) {
  return StatsOf({Where(count, mean * count, 0), count});
}

}  // namespace ddp::engine
