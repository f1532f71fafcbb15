#pragma once

#include "worker/engine/graph/graph.h"

// `buffers` are a node's inputs and then its outputs, as graph.h lists them.
namespace ddp::engine::cpu {

void LayerNormRows(const Node& node, float* const* buffers);
void LayerNormGradient(const Node& node, float* const* buffers);

}  // namespace ddp::engine::cpu
