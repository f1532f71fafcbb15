#pragma once

#include "worker/graph/graph.h"

namespace ddp {

// Folds each ReLU into a neighbouring node where that changes no result.
void FuseRelus(Graph& graph);

// Ends a forward graph with the loss. Its sums are the Totals alone.
void AppendLoss(Graph& graph);

// Ends a forward graph with the loss and the backward pass. Its sums are the gradient, laid out
// like the `weights_size` floats of the weights, and then the Totals.
void AppendLossAndGradients(Graph& graph, int64_t weights_size);

}  // namespace ddp
