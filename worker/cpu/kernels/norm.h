#pragma once

#include "worker/graph/graph.h"

// The normalization layers. `buffers` are a node's inputs and then its outputs, as graph.h lists
// them. BatchNorm's are followed by kBatchNormScratchRows floats a channel.
namespace ddp::cpu {

inline constexpr int64_t kBatchNormScratchRows = 5;

void LayerNormRows(const Node& node, float* const* buffers);
void LayerNormGradient(const Node& node, float* const* buffers);
void BatchNormColumns(const Node& node, int64_t samples, float* const* buffers);
void BatchNormGradient(const Node& node, float* const* buffers);

}  // namespace ddp::cpu
