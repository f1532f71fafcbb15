#pragma once

#include "worker/engine/graph/layers.h"

// Each of these gives a micro-batch's BatchStats.
namespace ddp::engine {

bool FitsLabels(Shape logits, int64_t class_axis, const Shape& labels);
// Those of the second and the last axis that could count the classes, the likelier first.
Shape ClassAxes(const Shape& logits, const Shape& labels);

// The outputs one after another, and then empty BatchStats.
Tensor Flattened(std::vector<Tensor> outputs);

Tensor CrossEntropy(Graph& graph, const Tensor& logits, int64_t class_axis, const Tensor& labels,
                    const std::vector<double>& class_weights, CrossEntropyOptions options);
Tensor SquaredError(const Tensor& outputs, const Tensor& targets);
Tensor BinaryCrossEntropy(const Tensor& logits, const Tensor& targets);
// For a model that outputs its own loss, the mean over `count` things.
Tensor OwnLoss(const Tensor& mean, const Tensor& count);

}  // namespace ddp::engine
