#pragma once

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/graph/graph.h"

// Softmax and cross-entropy over the rows of a matrix, as the operators of graph.h say.
namespace ddp::engine::cpu {

void SoftmaxRows(const Slab& slab, bool logarithm, const float* x, float* y);
void SoftmaxGradient(const Slab& slab, bool logarithm, const float* dy, const float* y, float* dx);

// It reads each row of logits once, into `scratch`, which has room for two. So `gradient` may be
// in their place. That and `class_weights` may be null.
BatchStats CrossEntropy(const Slab& slab, const CrossEntropyOptions& options, Elements logits,
                        const float* labels, const float* class_weights, float* scratch,
                        Elements gradient);

}  // namespace ddp::engine::cpu
