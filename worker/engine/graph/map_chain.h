#pragma once

#include <set>

#include "worker/engine/graph/tensor.h"

// Reads the kMaps between two nodes as one formula, for a kernel that computes it on the fly.
namespace ddp::engine {

// Who writes and who reads each value of a list of nodes.
struct Uses {
  Uses(const Graph& graph, const std::vector<Node>& nodes, ValueId result);

  std::vector<const Node*> writers;  // Of first outputs.
  std::vector<std::set<const Node*>> readers;
  std::vector<bool> from_weights;
  ValueId kept;  // The graph's result.
};

struct MapChain {
  const Node* start = nullptr;
  FusedExpr expr;  // Without steps if no kMap lies between.
};

// The formula that makes the value that `end` reads first out of the result of an `op` node, which
// is its input 0. Its other inputs are added to `others`, and count from 1. Empty if
// any value in between is needed elsewhere, or if another input could have a gradient.
std::optional<MapChain> FindMapChain(Graph& graph, const Uses& uses, Op op, const Node& end,
                                     const Shape& shape, std::vector<Tensor>& others);

// Whether it gives 0 wherever input 0 is 0, for finite other inputs.
bool KeepsZeros(const FusedExpr& expr);

}  // namespace ddp::engine
