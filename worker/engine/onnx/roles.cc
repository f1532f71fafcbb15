#include "worker/engine/onnx/roles.h"

#include <optional>
#include <set>

#include "common/base/text.h"
#include "worker/engine/graph/layers.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

using Names = std::set<std::string>;
constexpr char kAdvice[] = " Export it with ddpctl.export(model, example, path).";

bool ReadsValues(const onnx::NodeProto& node, int input) {
  static const Names none = {"Shape", "Size", "RandomNormalLike", "RandomUniformLike"};
  static const Names first_only = {"CastLike", "Dropout", "Resize"};
  return first_only.contains(node.op_type()) ? input == 0 : !none.contains(node.op_type());
}

bool PassesGradient(const onnx::NodeProto& node, int input, bool through_doubles) {
  static const Names none = {
      "And",   "ArgMax", "ArgMin", "Bernoulli",   "Equal", "Greater", "GreaterOrEqual",
      "IsInf", "IsNaN",  "Less",   "LessOrEqual", "Not",   "Or",      "StopGradient",
      "Xor"};
  const std::string& op = node.op_type();
  if (op == "Where") return input > 0;
  if (op != "Cast") return ReadsValues(node, input) && !none.contains(op);
  return std::ranges::any_of(node.attribute(), [&](const auto& attribute) {
    return attribute.name() == "to" &&
           (attribute.i() == onnx::TensorProto::FLOAT ||
            (through_doubles && attribute.i() == onnx::TensorProto::DOUBLE));
  });
}

Names Reached(const onnx::GraphProto& graph, Names reached, bool through_doubles) {
  for (auto node = graph.node().rbegin(); node != graph.node().rend(); ++node) {
    const bool any = std::any_of(node->output().begin(), node->output().end(),
                                 [&](const std::string& name) { return reached.contains(name); });
    for (int i = 0; any && i < node->input_size(); ++i) {
      if (PassesGradient(*node, i, through_doubles)) reached.insert(node->input(i));
    }
  }
  return reached;
}

Names OutputsOf(const onnx::GraphProto& graph) {
  Names names;
  for (const auto& output : graph.output()) names.insert(output.name());
  return names;
}

int64_t IntOr(const onnx::NodeProto& node, const char* name, int64_t fallback) {
  for (const auto& attribute : node.attribute()) {
    if (attribute.name() == name) return attribute.i();
  }
  return fallback;
}

bool IsMadeUp(const std::string& name) {
  return name.starts_with("onnx::") || name.starts_with('/');
}
bool IsConv(const std::string& op) { return op == "Conv" || op == "ConvTranspose"; }

class RoleFinder {
 public:
  RoleFinder(const onnx::ModelProto& model, const Record& record)
      : model_(model),
        record_(record),
        // The checkpoints of a version 1 file have no place for what lies before a cast to double.
        through_doubles_(record.version != 1),
        reached_(Reached(model.graph(), OutputsOf(model.graph()), through_doubles_)) {
    for (const auto& tensor : model.graph().initializer()) {
      if (tensor.data_type() == onnx::TensorProto::FLOAT) unseen_[tensor.name()] = &tensor;
    }
  }

  Roles Run() {
    const bool lists_all = record_.version >= 2;
    for (const onnx::NodeProto& node : model_.graph().node()) {
      operators_.insert(node.op_type());
      for (int i = 0; i < node.input_size(); ++i) {
        if (!(lists_all ? ReadsValues(node, i) : PassesGradient(node, i, through_doubles_)))
          continue;
        if (const auto entry = unseen_.extract(node.input(i))) Consider(node, i, *entry.mapped());
      }
    }
    for (const auto& [name, tensor] : unseen_) {
      if (lists_all) Consider({}, 0, *tensor);
    }
    record_.version == 0 ? Warn() : WarnOfUntrained();
    return std::move(roles_);
  }

 private:
  void Consider(const onnx::NodeProto& node, int input, const onnx::TensorProto& tensor) {
    const std::string& op = node.op_type();
    const std::string& name = tensor.name();
    Parameter parameter = {.name = name, .shape = ShapeOf(tensor)};
    const bool in_layer = input > 0 && (IsConv(op) || op == "Gemm" || op == "MatMul");
    const bool recorded = record_.parameters.contains(name);
    parameter.statistic = op == "BatchNormalization" && input >= 3 && !IsMadeUp(name);
    if (!parameter.statistic) {
      // An exporter's optimizer gives a weight that it has transposed a name of its own.
      const bool trained = record_.version > 0 ? recorded
                           : record_.exists
                               ? recorded || (in_layer && !record_.buffers.contains(name))
                               : in_layer || (!IsMadeUp(name) && tensor.dims_size() > 0);
      const bool kept =
          record_.version >= 2 ? Volume(parameter.shape) > 0 : reached_.contains(name);
      if (!trained || !kept) return;
      if (IsConv(op) && IsMadeUp(name)) folded_ = true;
      if (in_layer && (record_.exists ? !recorded : IsMadeUp(name))) renamed_.push_back(name);
      if (!record_.exists && !in_layer && !name.ends_with("weight") && !name.ends_with("bias"))
        doubtful_.push_back(name);
    }
    if (recorded) parameter.aliases = record_.parameters.at(name);
    if (record_.buffers.contains(name)) parameter.aliases = record_.buffers.at(name);
    parameter.frozen = record_.frozen.contains(name);
    parameter.channels_last = IsConv(op) && input == 1 && tensor.dims_size() == 4 &&
                              !IsNarrow(parameter.shape, IntOr(node, "group", 1));
    roles_.parameters.push_back(std::move(parameter));
  }

  static std::string Some(const std::vector<std::string>& names) {
    return absl::StrCat(Quoted(names[0]),
                        names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
  }

  // Version 1 does not say which parameters the model leaves unused, but the file lacks those.
  void WarnOfUntrained() {
    const auto is_copy = [](const Parameter& each) {
      return each.statistic && each.name.starts_with("getitem");
    };
    if (record_.version == 1 && std::ranges::any_of(roles_.parameters, is_copy))
      roles_.warnings.emplace_back(
          "a BatchNorm's second call will not reach its statistics. Export the model again.");
    std::vector<std::string> untrained;
    for (const auto& [name, aliases] : record_.parameters) {
      const bool used = record_.version >= 2 || FindInitializer(model_.graph(), name) != nullptr;
      if (used && !record_.frozen.contains(name) && !reached_.contains(name))
        untrained.push_back(name);
    }
    if (untrained.empty()) return;
    roles_.warnings.push_back(absl::StrCat(
        "no gradient reaches the parameter ", Some(untrained), ", so it will not train. ",
        record_.version == 1 ? "If it does in PyTorch, export the model again."
                             : "It does in PyTorch; use ddpctl run for this model."));
  }

  void Warn() {
    std::vector<std::string> lost;
    for (const auto& [name, aliases] : record_.parameters) {
      if (FindInitializer(model_.graph(), name) == nullptr) lost.push_back(name);
    }
    for (const auto& [name, aliases] : record_.buffers)
      folded_ |= name.ends_with("running_mean") && !operators_.contains("BatchNormalization");
    std::vector<std::string>& warnings = roles_.warnings;
    if (folded_) {
      warnings.push_back(absl::StrCat(
          "it was exported for inference: BatchNorm is folded into the convolutions.", kAdvice));
    } else if (!lost.empty()) {
      warnings.push_back(absl::StrCat("the parameter ", Some(lost),
                                      " is missing from it. Unless it is tied or unused, the "
                                      "exporter has folded or merged it, and it will not train.",
                                      kAdvice));
    } else if (!renamed_.empty()) {
      warnings.push_back(absl::StrCat("the exporter has renamed the weight ", Some(renamed_),
                                      ", so load_state_dict will not take the result.", kAdvice));
    }
    if (!doubtful_.empty()) {
      warnings.push_back(
          absl::StrCat("the file does not say whether ", Some(doubtful_),
                       " is a parameter or a buffer. It trains unless freeze names it."));
    }
    if (LostDropout()) {
      warnings.push_back(absl::StrCat(
          "it has no active dropout. If the model has, it was exported for inference.", kAdvice));
    }
  }

  // An export for inference leaves at most a Dropout that is switched off, so this is a guess.
  bool LostDropout() const {
    for (const onnx::NodeProto& node : model_.graph().node()) {
      if (node.op_type() == "Dropout") return node.input_size() < 2;
    }
    const bool attends = operators_.contains("Attention") ||
                         (operators_.contains("Softmax") && operators_.contains("MatMul"));
    return attends && model_.producer_name() == "pytorch";
  }

  const onnx::ModelProto& model_;
  const Record& record_;
  const bool through_doubles_;
  const Names reached_;
  std::map<std::string, const onnx::TensorProto*> unseen_;
  Names operators_;
  std::vector<std::string> renamed_;
  std::vector<std::string> doubtful_;
  bool folded_ = false;
  Roles roles_;
};

}  // namespace

Roles FindRoles(const onnx::ModelProto& model, const Record& record) {
  return RoleFinder(model, record).Run();
}

std::set<std::string> ReachedByGradient(const onnx::GraphProto& graph, const std::string& output) {
  return Reached(graph, {output}, true);
}

}  // namespace ddp::engine
