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
  node.clear_domain();
  node.clear_attribute();
}

template <typename List, typename Predicate>
void EraseIf(List& list, const Predicate& holds) {
  list.erase(std::remove_if(list.begin(), list.end(), holds), list.end());
}

// The function reads the graph's inputs and initializers under their own names. The graph declares
// its outputs, since older ONNX libraries have no such field in a function.
void TakeBody(const onnx::FunctionProto& function, onnx::GraphProto& graph) {
  *graph.mutable_node() = function.node();
  google::protobuf::RepeatedPtrField<onnx::ValueInfoProto> outputs;
  for (const std::string& name : function.output()) {
    const auto declared =
        std::ranges::find(graph.value_info(), "evaluation." + name, &onnx::ValueInfoProto::name);
    onnx::ValueInfoProto& output = *outputs.Add();
    if (declared != graph.value_info().end()) output = *declared;
    output.set_name(name);
  }
  graph.mutable_output()->Swap(&outputs);
  graph.clear_value_info();
}

void GuessInference(onnx::GraphProto& graph) {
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

void RemoveUnusedInitializers(onnx::GraphProto& graph) {
  std::set<std::string> used;
  for (const auto* values : {&graph.input(), &graph.output()}) {
    for (const auto& value : *values) used.insert(value.name());
  }
  for (const auto& node : graph.node()) used.insert(node.input().begin(), node.input().end());
  EraseIf(*graph.mutable_initializer(),
          [&](const auto& tensor) { return !used.contains(tensor.name()); });
}

void SeparateMergedInitializers(onnx::GraphProto& graph, const Record& record) {
  if (record.version >= 2) return;
  for (int i = 0; i < graph.node_size(); ++i) {
    const onnx::NodeProto& node = graph.node(i);
    if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1) continue;
    const onnx::TensorProto* original = FindInitializer(graph, node.input(0));
    // With a record, it is a clone, a whole slice or a BatchNorm's next call. A version 1 file
    // still gets a copy there, since its checkpoints were made so; FindRoles warns of that.
    const bool changes = record.parameters.contains(node.input(0)) || IsStatistic(node.input(0));
    if (original == nullptr || (record.exists && record.version == 0 && changes)) continue;
    onnx::TensorProto& copy = *graph.add_initializer() = *original;
    copy.set_name(node.output(0));
    graph.mutable_node()->DeleteSubrange(i--, 1);
  }
}

void ReconnectStatistics(onnx::GraphProto& graph) {
  static const std::set<std::string> updates = {"Add", "Cast", "CastLike", "Identity", "Mul"};
  std::map<std::string, std::string> stored;  // Behind each statistic, and each update of one.
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    if (node.op_type() == "BatchNormalization" && node.input_size() == 5) {
      for (const int i : {3, 4}) {
        if (stored.contains(node.input(i))) {
          node.set_input(i, stored[node.input(i)]);
        } else if (FindInitializer(graph, node.input(i)) != nullptr) {
          stored[node.input(i)] = node.input(i);
        }
      }
    } else if (updates.contains(node.op_type()) && node.output_size() == 1) {
      for (int i = 0; i < (node.op_type() == "CastLike" ? 1 : 2) && i < node.input_size(); ++i) {
        if (stored.contains(node.input(i))) stored[node.output(0)] = stored[node.input(i)];
      }
    }
  }
  RemoveUnusedNodes(graph);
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

void SwitchToInference(onnx::ModelProto& model) {
  onnx::GraphProto& graph = *model.mutable_graph();
  const auto own = [](const auto& each) { return each.domain() == kOwnDomain; };
  const auto stored = std::ranges::find_if(model.functions(), [&](const auto& function) {
    return own(function) && function.name() == "Evaluation";
  });
  stored == model.functions().end() ? GuessInference(graph) : TakeBody(*stored, graph);
  for (onnx::NodeProto& node : *graph.mutable_node()) {
    if (own(node) && node.op_type() == "StopGradient") Become(node, "Identity");
  }
  RemoveUnusedNodes(graph);
  EraseIf(*model.mutable_functions(), own);
  EraseIf(*model.mutable_opset_import(), own);
}

}  // namespace ddp::engine
