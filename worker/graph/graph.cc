#include "worker/graph/graph.h"

namespace ddp {

int64_t ForwardMultiplyAdds(const Graph& graph) {
  int64_t count = 0;
  for (const Node& node : graph.nodes) {
    if (node.op == Op::kConv) count += node.window.weights() * node.window.out_area();
    if (node.op == Op::kLinear) count += node.dense.in * node.dense.out;
  }
  return count;
}

}  // namespace ddp
