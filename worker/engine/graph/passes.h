#pragma once

#include "worker/engine/graph/tensor.h"

namespace ddp::engine {

// Each of these makes `result`, which ends with the BatchStats, the end of the graph's sums, and
// leaves the graph ready for a device.
void FinishForward(Graph& graph, const Tensor& result);
// The sums begin with the gradient of the BatchStats' loss, laid out like the first `trained_size`
// floats of the weights. A running statistic has its change there.
void FinishWithGradients(Graph& graph, const Tensor& result, int64_t trained_size);

// The parts of those. `result` is a value that must survive, besides the sums.
void RemoveUnusedNodes(Graph& graph, ValueId result);
// C++ leaves it to the compiler which side of `a * b + c * d` appends its nodes first, and their
// order decides how gradients are added. This removes that choice. Returns `result`'s new number.
ValueId OrderCanonically(Graph& graph, ValueId result);
// Replaces softmax(q k^T * scale) v with kAttention, as far as the graph's `fused_attention` goes.
// It must come before FuseMaps.
void FuseAttention(Graph& graph, ValueId result);
// Folds biases and ReLUs into neighbouring layers.
void FuseIntoLayers(Graph& graph, ValueId result);
// Joins each kMap to the one that alone reads it.
void FuseMaps(Graph& graph, ValueId result);
void Differentiate(Graph& graph, ValueId stats, int64_t trained_size);
// Moves a value into the sums, through a copy if it cannot be written there in the first place.
void MoveToSums(Graph& graph, ValueId value, int64_t offset);

}  // namespace ddp::engine
