#pragma once

#include "worker/engine/graph/graph.h"

namespace ddp::engine {

// Whether the operator reads its operands in the graph's precision.
bool IsGemm(Op op);

// Marks the values of a finished bfloat16 graph that are stored as bfloat16. They are much the same
// as under PyTorch's autocast: the products' results, what is computed from those alone, and what
// only products read. Sums, statistics, weights' gradients and indices stay float32, and so do the
// inputs and outputs of the nodes that the back end computes in float32.
void MarkNarrowValues(Graph& graph);

}  // namespace ddp::engine
