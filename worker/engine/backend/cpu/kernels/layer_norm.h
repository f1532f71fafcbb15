#pragma once

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/graph/graph.h"

// `buffers` are a node's inputs and then its outputs, as graph.h lists them.
namespace ddp::engine::cpu {

void LayerNormRows(const Node& node, const Elements* buffers);
void LayerNormGradient(const Node& node, const Elements* buffers);

}  // namespace ddp::engine::cpu
