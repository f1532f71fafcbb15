#pragma once

#include "worker/engine/graph/layers.h"

// Each of these gives a micro-batch's BatchStats.
namespace ddp::engine {

// The axis of `logits` that counts the classes, if labels of this shape fit them.
std::optional<int64_t> ClassAxis(const Shape& logits, const Shape& labels);

Tensor CrossEntropy(Graph& graph, const Tensor& logits, int64_t class_axis, const Tensor& labels,
                    const std::vector<double>& class_weights, CrossEntropyOptions options);
Tensor SquaredError(const Tensor& outputs, const Tensor& targets);
Tensor BinaryCrossEntropy(const Tensor& logits, const Tensor& targets);
// For a model that outputs its own loss, the mean over `count` things.
Tensor OwnLoss(const Tensor& mean, const Tensor& count);

}  // namespace ddp::engine
