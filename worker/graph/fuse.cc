#include <algorithm>

#include "worker/graph/passes.h"

namespace ddp {
namespace {

// The node that reads `value`, if that is its only use.
Node* SoleReader(Graph& graph, ValueId value) {
  Node* reader = nullptr;
  int64_t uses = value == graph.logits ? 1 : 0;
  for (Node& node : graph.nodes) {
    const int64_t count = std::count(node.inputs.begin(), node.inputs.end(), value);
    if (count > 0) reader = &node;
    uses += count;
  }
  return uses == 1 ? reader : nullptr;
}

Node& Writer(Graph& graph, ValueId value) {
  return *std::find_if(graph.nodes.begin(), graph.nodes.end(),
                       [&](const Node& node) { return node.outputs[0] == value; });
}

bool Absorb(Graph& graph, const Node& relu) {
  // max(relu(x)) is relu(max(x)), and the latter has fewer values to rectify.
  if (Node* pool = SoleReader(graph, relu.outputs[0]);
      pool != nullptr && pool->op == Op::kMaxPool) {
    pool->inputs[0] = relu.inputs[0];
    pool->relu = true;
    return true;
  }
  Node& writer = Writer(graph, relu.inputs[0]);
  const bool can_rectify =
      writer.op == Op::kConv || writer.op == Op::kLinear || writer.op == Op::kMaxPool;
  if (!can_rectify || SoleReader(graph, relu.inputs[0]) != &relu) return false;
  writer.outputs[0] = relu.outputs[0];
  writer.relu = true;
  return true;
}

}  // namespace

void FuseRelus(Graph& graph) {
  for (auto node = graph.nodes.begin(); node != graph.nodes.end();) {
    node = node->op == Op::kRelu && Absorb(graph, *node) ? graph.nodes.erase(node) : node + 1;
  }
}

}  // namespace ddp
