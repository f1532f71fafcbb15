#include <algorithm>
#include <set>

#include "worker/engine/graph/passes.h"

namespace ddp::engine {
namespace {

// Who writes and who reads each value. A node that is fused away gets Op::kCount until the end.
class Wiring {
 public:
  Wiring(Graph& graph, ValueId result)
      : graph_(graph), result_(result), writers_(graph.values.size()), readers_(writers_.size()) {
    for (Node& node : graph.nodes) Connect(node);
  }
  ~Wiring() {
    std::erase_if(graph_.nodes, [](const Node& node) { return node.op == Op::kCount; });
  }

  // Null unless one node is all that needs the value.
  Node* SoleReader(ValueId id) const {
    const bool kept = id == result_ || graph_.values[id].storage != Storage::kWorkspace;
    return !kept && readers_[id].size() == 1 ? *readers_[id].begin() : nullptr;
  }
  // The node whose first output only `reader` needs.
  Node* PrivateWriter(ValueId id, const Node& reader) const {
    return SoleReader(id) == &reader && writers_[id]->outputs[0] == id ? writers_[id] : nullptr;
  }

  // Takes `gone` out, and puts `fused` in the place of `kept`.
  void Merge(Node& gone, Node& kept, Node fused) {
    for (Node* node : {&gone, &kept}) {
      for (const ValueId id : node->inputs) {
        if (id != kNoValue) readers_[id].erase(node);
      }
    }
    gone.op = Op::kCount;
    Connect(kept = std::move(fused));
  }

 private:
  void Connect(Node& node) {
    for (const ValueId id : node.inputs) {
      if (id != kNoValue) readers_[id].insert(&node);
    }
    for (const ValueId id : node.outputs) {
      if (id != kNoValue) writers_[id] = &node;
    }
  }

  Graph& graph_;
  ValueId result_;
  std::vector<Node*> writers_;
  std::vector<std::set<Node*>> readers_;
};

void FuseBias(const Graph& graph, Wiring& wiring, Node& add) {
  const std::vector<FusedExpr::Step>& steps = add.expr.steps;
  if (steps.size() != 3 || add.inputs.size() != 2 || steps[2].fn != Fn::kAdd) return;
  for (const size_t side : {0, 1}) {
    Node* linear = wiring.PrivateWriter(add.inputs[side], add);
    if (linear == nullptr || linear->op != Op::kLinear || linear->inputs[2] != kNoValue ||
        linear->relu || !graph.ReadsFlat(add, side)) {
      continue;
    }
    const Dense& dense = linear->dense;
    const Value& bias = graph.values[add.inputs[1 - side]];
    const Strided row = Strided::Contiguous({dense.out}).Broadcast({dense.rows, dense.out});
    if (bias.storage == Storage::kWorkspace || bias.size != dense.out ||
        Coalesced({add.views[1 - side]}) != Coalesced({row})) {
      continue;
    }
    Node fused = *linear;
    fused.inputs[2] = add.inputs[1 - side];
    fused.outputs[0] = add.outputs[0];
    return wiring.Merge(add, *linear, fused);
  }
}

// The upper limit, if the node is nothing but a ReLU or a clamp from 0.
std::optional<float> CeilingOf(const Graph& graph, const Node& map) {
  const std::vector<FusedExpr::Step>& steps = map.expr.steps;
  if (map.inputs.size() != 1 || !graph.ReadsFlat(map, 0)) return std::nullopt;
  if (steps.size() == 2 && steps[1].fn == Fn::kRelu) return Node().ceiling;
  if (steps.size() != 4 || steps[3].fn != Fn::kClamp) return std::nullopt;
  const auto& [x, low, high] = steps[3].operands;
  if (steps[x].fn != Fn::kInput || steps[low].constant != 0 || !(steps[high].constant > 0))
    return std::nullopt;
  return steps[high].constant;
}

void FuseRelu(const Graph& graph, Wiring& wiring, Node& relu) {
  const std::optional<float> ceiling = CeilingOf(graph, relu);
  if (!ceiling) return;
  const bool plain = std::isinf(*ceiling);
  // max(relu(x)) is relu(max(x)), and the latter has fewer values to rectify.
  if (Node* pool = wiring.SoleReader(relu.outputs[0]);
      plain && pool != nullptr && pool->op == Op::kMaxPool) {
    Node fused = *pool;
    fused.inputs[0] = relu.inputs[0];
    fused.relu = true;
    return wiring.Merge(relu, *pool, fused);
  }
  Node* layer = wiring.PrivateWriter(relu.inputs[0], relu);
  if (layer == nullptr || layer->relu) return;
  if (const Op op = layer->op;
      op == Op::kBatchNorm ||
      (plain && (op == Op::kConv || op == Op::kLinear || op == Op::kMaxPool))) {
    Node fused = *layer;
    fused.outputs[0] = relu.outputs[0];
    fused.relu = true;
    fused.ceiling = *ceiling;
    wiring.Merge(relu, *layer, fused);
  }
}

// Gives all views the shape of the first or of the last, if a reshape allows it.
bool ShareOneShape(std::vector<Strided>& views) {
  if (views.empty()) return true;
  for (const Shape& shape : {Shape(views.front().shape), Shape(views.back().shape)}) {
    std::vector<Strided> reshaped;
    for (const Strided& view : views) {
      if (const std::optional<Strided> same = view.Reshaped(shape)) reshaped.push_back(*same);
    }
    if (reshaped.size() == views.size()) return views = reshaped, true;
  }
  return false;
}

std::optional<Node> Joined(const Graph& graph, const Node& first, const Node& second) {
  std::vector<ValueId> inputs = first.inputs;
  std::vector<Strided> views = first.views;
  for (size_t i = 0; i < second.inputs.size(); ++i) {
    if (second.inputs[i] == first.outputs[0]) {
      if (!graph.ReadsFlat(second, i)) return std::nullopt;
      continue;
    }
    inputs.push_back(second.inputs[i]);
    views.push_back(second.views[i]);
  }
  if (!ShareOneShape(views)) return std::nullopt;

  Node fused = {
      .op = Op::kMap, .name = second.name, .outputs = second.outputs, .origin = second.origin};
  FusedExpr& expr = fused.expr;
  size_t taken = 0;
  const auto next_input = [&] {
    size_t same = 0;
    while (inputs[same] != inputs[taken] || views[same] != views[taken]) ++same;
    ++taken;
    return expr.Input(static_cast<int>(same));
  };
  std::vector<int> steps(first.inputs.size());
  std::generate(steps.begin(), steps.end(), next_input);
  const int between = expr.Inline(first.expr, steps)[first.expr.results[0]];
  steps.clear();
  for (const ValueId id : second.inputs)
    steps.push_back(id == first.outputs[0] ? between : next_input());
  const std::vector<int> moved = expr.Inline(second.expr, steps);
  for (const int result : second.expr.results) expr.results.push_back(moved[result]);
  for (const int used : expr.Prune()) {
    fused.inputs.push_back(inputs[used]);
    fused.views.push_back(views[used]);
  }
  if (fused.inputs.size() > kMaxFusedInputs || expr.steps.size() > kMaxFusedSteps)
    return std::nullopt;
  return fused;
}

}  // namespace

void FuseIntoLayers(Graph& graph, ValueId result) {
  Wiring wiring(graph, result);
  for (Node& node : graph.nodes) {
    if (node.op == Op::kMap) FuseBias(graph, wiring, node);
    if (node.op == Op::kMap) FuseRelu(graph, wiring, node);
  }
}

// From the end, so that the branches of a formula have met by the time their root is reached.
void FuseMaps(Graph& graph, ValueId result) {
  Wiring wiring(graph, result);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (node->op != Op::kMap || node->outputs.size() != 1) continue;
    Node* reader = wiring.SoleReader(node->outputs[0]);
    if (reader == nullptr || reader->op != Op::kMap) continue;
    if (std::optional<Node> fused = Joined(graph, *node, *reader))
      wiring.Merge(*node, *reader, *std::move(fused));
  }
}

}  // namespace ddp::engine
