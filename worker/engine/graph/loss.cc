#include "worker/engine/graph/loss.h"

#include "worker/engine/graph/along_axes.h"

namespace ddp::engine {
namespace {

Tensor Total(const Tensor& x) { return Sum(x, Sequence(x.rank())); }

Tensor StatsOf(std::vector<Tensor> leading) {
  leading.resize(kStatsSize, 0);
  for (Tensor& number : leading) number = Reshape(number, {1});
  return Concat(leading, 0);
}

}  // namespace

std::optional<int64_t> ClassAxis(const Shape& logits, const Shape& labels) {
  if (logits.size() < 2) return std::nullopt;
  const int64_t last = std::ssize(logits) - 1;
  // Where both fit: sequences have their classes last, and images first.
  for (const int64_t axis : last <= 2 ? Shape{last, 1} : Shape{1, last}) {
    Shape rest = logits;
    rest.erase(rest.begin() + axis);
    if (WithoutOnes(rest) == WithoutOnes(labels)) return axis;
  }
  return std::nullopt;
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
