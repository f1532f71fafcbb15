#include "worker/engine/onnx/rewrite.h"

#include <algorithm>
#include <map>
#include <set>

#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

template <typename List>
void KeepFirst(List& list, int count) {
  if (list.size() > count) list.DeleteSubrange(count, list.size() - count);
}

void Become(onnx::NodeProto& node, const char* op_type) {
  node.set_op_type(op_type);
  node.clear_attribute();
}

}  // namespace

void RemoveUnusedNodes(onnx::GraphProto& graph) {
  std::set<std::string> used;
  for (const auto& output : graph.output()) used.insert(output.name());
  for (int i = graph.node_size() - 1; i >= 0; --i) {
    const onnx::NodeProto& node = graph.node(i);
    if (std::any_of(node.output().begin(), node.output().end(), [&](const std::string& name) {
          return !name.empty() && used.contains(name);
        })) {
      used.insert(node.input().begin(), node.input().end());
    } else {
      graph.mutable_node()->DeleteSubrange(i, 1);
    }
  }
}

void SeparateMergedInitializers(onnx::GraphProto& graph) {
  for (int i = 0; i < graph.node_size(); ++i) {
    const onnx::NodeProto& node = graph.node(i);
    if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1) continue;
    const onnx::TensorProto* original = FindInitializer(graph, node.input(0));
    if (original == nullptr) continue;
    onnx::TensorProto& copy = *graph.add_initializer() = *original;
    copy.set_name(node.output(0));
    graph.mutable_node()->DeleteSubrange(i--, 1);
  }
}

void SwitchBatchNormToInference(const onnx::GraphProto& graph, onnx::NodeProto& node) {
  if (node.op_type() != "BatchNormalization" || node.input_size() != 5 ||
      FindInitializer(graph, node.input(3)) == nullptr) {
    return;
  }
  KeepFirst(*node.mutable_output(), 1);
  for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
    if (attribute.name() == "training_mode") attribute.set_i(0);
  }
}

void SwitchToInference(onnx::GraphProto& graph) {
  std::map<std::string, onnx::NodeProto*> random;
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    const std::string& op = node.op_type();
    if (op == "Dropout") {
      KeepFirst(*node.mutable_input(), 1);
    } else if (op == "BatchNormalization") {
      SwitchBatchNormToInference(graph, node);
    } else if (op == "RandomUniformLike" && node.input_size() == 1 && node.output_size() == 1) {
      random[node.output(0)] = &node;
    } else if (op == "Less" && node.input_size() == 2 && random.contains(node.input(0))) {
      // Channel dropout and stochastic depth multiply by (random < p) / p. Its mean is (0 + p) / p.
      onnx::NodeProto& source = *random[node.input(0)];
      Become(source, "Sub");
      KeepFirst(*source.mutable_input(), 1);
      source.add_input(std::string(source.input(0)));
      Become(node, "Add");
      graph.clear_value_info();
    }
  }
  RemoveUnusedNodes(graph);
}

}  // namespace ddp::engine
