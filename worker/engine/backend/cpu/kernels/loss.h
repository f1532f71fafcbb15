#pragma once

#include "worker/engine/graph/graph.h"

// Softmax and cross-entropy over the rows of a matrix, as the operators of graph.h say.
namespace ddp::engine::cpu {

void SoftmaxRows(const Slab& slab, bool logarithm, const float* x, float* y);
void SoftmaxGradient(const Slab& slab, bool logarithm, const float* dy, const float* y, float* dx);

// `class_weights` and `gradient` may be null.
BatchStats CrossEntropy(const Slab& slab, const CrossEntropyOptions& options, const float* logits,
                        const float* labels, const float* class_weights, float* gradient);

}  // namespace ddp::engine::cpu
