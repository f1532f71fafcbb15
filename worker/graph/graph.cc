#include "worker/graph/graph.h"

#include <map>

namespace ddp {

int64_t ForwardMultiplyAdds(const Graph& graph) {
  int64_t count = 0;
  for (const Node& node : graph.nodes) {
    if (node.op == Op::kConv) count += node.window.weights() * node.window.out_area();
    if (node.op == Op::kLinear) count += node.dense.in * node.dense.out;
  }
  return count;
}

std::vector<Stage> CutIntoStages(const Graph& graph, int64_t bucket_floats) {
  std::map<int64_t, int64_t, std::greater<>> written_by;  // Offset to node.
  for (int64_t index = 0; index < std::ssize(graph.nodes); ++index) {
    for (const ValueId id : graph.nodes[index].outputs) {
      if (id != kNoValue && graph.values[id].storage == Storage::kSums)
        written_by[graph.values[id].offset] = index;
    }
  }
  std::vector<Stage> stages;
  Stage rest = {{0, std::ssize(graph.nodes)}, {0, graph.sums_size}};
  int64_t node_end = 0;
  for (const auto& [offset, node] : written_by) {
    node_end = std::max(node_end, node + 1);
    if (offset == 0 || rest.sums.end - offset < bucket_floats) continue;
    stages.push_back({{rest.nodes.first, node_end}, {offset, rest.sums.end}});
    rest = {{node_end, rest.nodes.end}, {0, offset}};
  }
  stages.push_back(rest);
  return stages;
}

}  // namespace ddp
