#include "worker/graph/passes.h"

namespace ddp {
namespace {

void AppendCrossEntropy(Graph& graph, int64_t totals_offset, ValueId logits_gradient) {
  const ValueId totals = graph.AddValue({.size = kTotalsSize,
                                         .per_sample = false,
                                         .storage = Storage::kSums,
                                         .offset = totals_offset});
  graph.nodes.push_back({.op = Op::kCrossEntropy,
                         .name = "loss",
                         .inputs = {graph.logits},
                         .outputs = {totals, logits_gradient}});
  graph.sums_size = totals_offset + kTotalsSize;
}

// Reverse mode. A value's gradients from several readers are added last reader first, an order
// that the model alone decides.
class Differentiator {
 public:
  explicit Differentiator(Graph& graph)
      : graph_(graph), needed_(graph.values.size()), gradients_(graph.values.size(), kNoValue) {
    for (size_t id = 0; id < needed_.size(); ++id) {
      needed_[id] = graph.values[id].storage == Storage::kWeights;
    }
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) {
        if (Needs(input)) needed_[node.outputs[0]] = true;
      }
    }
  }

  void Run(int64_t weights_size) {
    const std::vector<Node> forward = graph_.nodes;
    gradients_[graph_.logits] = graph_.AddValueLike(graph_.logits);
    AppendCrossEntropy(graph_, weights_size, gradients_[graph_.logits]);
    for (auto node = forward.rbegin(); node != forward.rend(); ++node) {
      const ValueId y = node->outputs[0];
      if (needed_[y] && gradients_[y] != kNoValue) Backward(*node, gradients_[y]);
    }
    for (size_t id = 0; id < gradients_.size(); ++id) {
      if (graph_.values[id].storage != Storage::kWeights || gradients_[id] == kNoValue) continue;
      graph_.values[gradients_[id]].storage = Storage::kSums;
      graph_.values[gradients_[id]].offset = graph_.values[id].offset;
    }
  }

 private:
  bool Needs(ValueId value) const { return value != kNoValue && needed_[value]; }

  void Backward(const Node& node, ValueId dy) {
    switch (node.op) {
      case Op::kConv:
        return Layer(node, dy, Op::kConvWeightGradient, Op::kConvInputGradient);
      case Op::kLinear:
        return Layer(node, dy, Op::kLinearWeightGradient, Op::kLinearInputGradient);
      case Op::kMaxPool:
        return Flow(node, Op::kMaxPoolGradient, {dy, node.outputs[1]}, {node.inputs[0]});
      case Op::kRelu:
        return Flow(node, Op::kReluGradient, {dy, node.outputs[0]}, {node.inputs[0]});
      case Op::kAdd:
        for (const ValueId input : node.inputs) Accumulate(node, input, dy);
        return;
      default:  // Only the operators above can depend on a weight.
        return;
    }
  }

  void Layer(const Node& node, ValueId dy, Op weight_gradient, Op input_gradient) {
    if (node.relu) dy = Emit(node, Op::kReluGradient, {dy, node.outputs[0]}, {dy})[0];
    const ValueId x = node.inputs[0];
    Flow(node, weight_gradient, {x, dy}, {node.inputs[1], node.inputs[2]});
    if (Needs(x)) Flow(node, input_gradient, {dy, node.inputs[1]}, {x});
  }

  // Emits a node whose outputs add to the gradients of `targets`.
  void Flow(const Node& origin, Op op, std::vector<ValueId> inputs,
            const std::vector<ValueId>& targets) {
    const std::vector<ValueId> parts = Emit(origin, op, std::move(inputs), targets);
    for (size_t i = 0; i < targets.size(); ++i) Accumulate(origin, targets[i], parts[i]);
  }

  void Accumulate(const Node& origin, ValueId target, ValueId part) {
    if (!Needs(target)) return;
    const ValueId earlier = gradients_[target];
    gradients_[target] =
        earlier == kNoValue ? part : Emit(origin, Op::kAdd, {earlier, part}, {target})[0];
  }

  // Appends a node with `origin`'s geometry, and outputs sized like `models`.
  std::vector<ValueId> Emit(const Node& origin, Op op, std::vector<ValueId> inputs,
                            const std::vector<ValueId>& models) {
    Node node = {op, origin.name, std::move(inputs), {}, origin.window, origin.dense};
    for (const ValueId model : models) {
      node.outputs.push_back(model == kNoValue ? kNoValue : graph_.AddValueLike(model));
    }
    return graph_.nodes.emplace_back(std::move(node)).outputs;
  }

  Graph& graph_;
  std::vector<bool> needed_;
  std::vector<ValueId> gradients_;
};

}  // namespace

void AppendLoss(Graph& graph) { AppendCrossEntropy(graph, 0, kNoValue); }

void AppendLossAndGradients(Graph& graph, int64_t weights_size) {
  Differentiator(graph).Run(weights_size);
}

}  // namespace ddp
