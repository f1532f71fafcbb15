#include <algorithm>
#include <numeric>
#include <utility>

#include "worker/engine/graph/passes.h"

namespace ddp::engine {
namespace {

// Each node's place in a walk that finishes a node's inputs, left to right, before the node.
std::vector<int> PlacesInWalk(const Graph& graph, ValueId result) {
  std::vector<int> writers(graph.values.size(), -1);
  std::vector<int> pending;
  for (int index = static_cast<int>(graph.nodes.size()); index-- > 0;) {
    for (const ValueId id : graph.nodes[index].outputs) {
      if (id != kNoValue) writers[id] = index;
    }
    pending.push_back(index);  // For those that the result does not need, such as a BatchNorm.
  }
  if (writers[result] >= 0) pending.push_back(writers[result]);
  std::vector<int> places(graph.nodes.size(), -1);
  std::vector<bool> opened(graph.nodes.size());
  for (int next = 0; !pending.empty();) {
    const int index = pending.back();
    if (opened[index]) {
      if (places[index] < 0) places[index] = next++;
      pending.pop_back();
      continue;
    }
    opened[index] = true;
    const std::vector<ValueId>& inputs = graph.nodes[index].inputs;
    for (auto id = inputs.rbegin(); id != inputs.rend(); ++id) {
      if (*id != kNoValue && writers[*id] >= 0) pending.push_back(writers[*id]);
    }
  }
  return places;
}

// Gives the nodes' outputs their numbers anew, in running order. Returns each value's new one.
std::vector<ValueId> RenumberValues(Graph& graph) {
  std::vector<ValueId> written;
  for (const Node& node : graph.nodes)
    std::ranges::remove_copy(node.outputs, std::back_inserter(written), kNoValue);
  std::vector<ValueId> ascending = written;
  std::ranges::sort(ascending);
  const std::vector<Value> values = graph.values;
  std::vector<ValueId> moved(values.size());
  std::iota(moved.begin(), moved.end(), 0);
  for (size_t i = 0; i < written.size(); ++i)
    graph.values[moved[written[i]] = ascending[i]] = values[written[i]];
  for (Node& node : graph.nodes) {
    for (std::vector<ValueId>* ids : {&node.inputs, &node.outputs}) {
      for (ValueId& id : *ids) id = id == kNoValue ? id : moved[id];
    }
  }
  return moved;
}

}  // namespace

ValueId OrderCanonically(Graph& graph, ValueId result) {
  const std::vector<int> places = PlacesInWalk(graph, result);
  // Neighbours with one name come from one operator, and the operators keep the model's order.
  std::vector<std::array<int, 3>> order;
  for (int index = 0, run = 0; index < std::ssize(places); ++index) {
    if (index > 0 && graph.nodes[index].name != graph.nodes[index - 1].name) ++run;
    order.push_back({run, places[index], index});
  }
  std::ranges::sort(order);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  for (const auto& [run, place, index] : order) graph.nodes.push_back(std::move(nodes[index]));
  return RenumberValues(graph)[result];
}

}  // namespace ddp::engine
