#include "worker/engine/onnx/roles.h"

#include <optional>
#include <set>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <google/protobuf/unknown_field_set.h>

#include "common/base/text.h"
#include "worker/engine/graph/layers.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

using Names = std::set<std::string>;
constexpr char kAdvice[] = " Export it with ddpctl.export(model, example, path).";

// What the exporter recorded of the module's parameters.
struct Record {
  bool exists = false;
  bool complete = false;                                       // It comes from ddpctl.export.
  std::map<std::string, std::vector<std::string>> parameters;  // With their other names.
  Names frozen;
  Names buffers;
};

// A line for each tensor: its kind and its names, with tabs between them.
void ReadOwnRecord(const std::string& text, Record& record) {
  record = {.exists = true, .complete = true};
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, '\t');
    if (words.size() < 2) continue;
    record.parameters[words[1]].assign(words.begin() + 2, words.end());
    if (words[0] == "frozen") record.frozen.insert(words[1]);
  }
}

// Lines such as "p_fc_weight: PARAMETER target='fc.weight'".
void ReadSignature(const std::string& text, Record& record) {
  record.exists = true;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> parts = absl::StrSplit(line, '\'');
    if (parts.size() < 3) continue;
    if (absl::StrContains(parts[0], ": PARAMETER ")) record.parameters[parts[1]];
    if (absl::StrContains(parts[0], ": BUFFER ")) record.buffers.insert(parts[1]);
  }
}

Record ReadRecord(const onnx::ModelProto& model) {
  constexpr int kGraphMetadataField = 16;  // Newer than some ONNX libraries, so read by number.
  Record record;
  const google::protobuf::UnknownFieldSet& unknown = model.graph().unknown_fields();
  const auto* field = onnx::GraphProto::descriptor()->FindFieldByNumber(kGraphMetadataField);
  const auto* access = onnx::GraphProto::GetReflection();
  std::vector<std::string> entries;
  for (int i = 0; field != nullptr && i < access->FieldSize(model.graph(), field); ++i)
    entries.push_back(access->GetRepeatedMessage(model.graph(), field, i).SerializeAsString());
  for (int i = 0; i < unknown.field_count(); ++i) {
    if (unknown.field(i).number() == kGraphMetadataField &&
        unknown.field(i).type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      entries.emplace_back(unknown.field(i).length_delimited());
    }
  }
  for (const std::string& bytes : entries) {
    onnx::StringStringEntryProto entry;
    if (entry.ParseFromString(bytes) && entry.key().ends_with("ExportedProgram.graph_signature"))
      ReadSignature(entry.value(), record);
  }
  for (const auto& entry : model.metadata_props()) {
    if (entry.key() == "ddpctl.tensors.v1") ReadOwnRecord(entry.value(), record);
  }
  return record;
}

bool PassesGradient(const onnx::NodeProto& node, int input) {
  static const Names none = {"And",     "ArgMax",         "ArgMin", "Equal",
                             "Greater", "GreaterOrEqual", "IsInf",  "IsNaN",
                             "Less",    "LessOrEqual",    "Not",    "Or",
                             "Shape",   "Size",           "Xor",    "RandomUniformLike"};
  static const Names first_only = {"CastLike", "Dropout", "Resize"};
  const std::string& op = node.op_type();
  if (op == "Where") return input > 0;
  if (op == "Cast") {
    return std::any_of(node.attribute().begin(), node.attribute().end(), [](const auto& attribute) {
      return attribute.name() == "to" && attribute.i() == onnx::TensorProto::FLOAT;
    });
  }
  return first_only.contains(op) ? input == 0 : !none.contains(op);
}

Names ReachedByGradients(const onnx::GraphProto& graph) {
  Names reached;
  for (const auto& output : graph.output()) reached.insert(output.name());
  for (auto node = graph.node().rbegin(); node != graph.node().rend(); ++node) {
    const bool any = std::any_of(node->output().begin(), node->output().end(),
                                 [&](const std::string& name) { return reached.contains(name); });
    for (int i = 0; any && i < node->input_size(); ++i) {
      if (PassesGradient(*node, i)) reached.insert(node->input(i));
    }
  }
  return reached;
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
  explicit RoleFinder(const onnx::ModelProto& model)
      : model_(model), record_(ReadRecord(model)), reached_(ReachedByGradients(model.graph())) {
    for (const auto& tensor : model.graph().initializer()) {
      if (tensor.data_type() == onnx::TensorProto::FLOAT) unseen_[tensor.name()] = &tensor;
    }
  }

  Roles Run() {
    for (const onnx::NodeProto& node : model_.graph().node()) {
      operators_.insert(node.op_type());
      for (int i = 0; i < node.input_size(); ++i) {
        if (!PassesGradient(node, i)) continue;
        if (const auto entry = unseen_.extract(node.input(i))) Consider(node, i, *entry.mapped());
      }
    }
    if (!record_.complete) Warn();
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
      const bool trained = record_.complete ? recorded
                           : record_.exists
                               ? recorded || (in_layer && !record_.buffers.contains(name))
                               : in_layer || (!IsMadeUp(name) && tensor.dims_size() > 0);
      if (!trained || !reached_.contains(name)) return;
      if (IsConv(op) && IsMadeUp(name)) folded_ = true;
      if (in_layer && (record_.exists ? !recorded : IsMadeUp(name))) renamed_.push_back(name);
      if (!record_.exists && !in_layer && !name.ends_with("weight") && !name.ends_with("bias"))
        doubtful_.push_back(name);
    }
    if (recorded) parameter.aliases = record_.parameters.at(name);
    parameter.frozen = record_.frozen.contains(name);
    parameter.channels_last = IsConv(op) && input == 1 && tensor.dims_size() == 4 &&
                              !IsNarrow(parameter.shape, IntOr(node, "group", 1));
    roles_.parameters.push_back(std::move(parameter));
  }

  static std::string Some(const std::vector<std::string>& names) {
    return absl::StrCat(Quoted(names[0]),
                        names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "");
  }

  void Warn() {
    std::vector<std::string> lost;
    for (const auto& [name, aliases] : record_.parameters) {
      if (FindInitializer(model_.graph(), name) == nullptr) lost.push_back(name);
    }
    for (const std::string& name : record_.buffers)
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
      if (node.op_type() == "Dropout") return node.input_size() < 3;
    }
    const bool attends = operators_.contains("Attention") ||
                         (operators_.contains("Softmax") && operators_.contains("MatMul"));
    return attends && model_.producer_name() == "pytorch";
  }

  const onnx::ModelProto& model_;
  const Record record_;
  const Names reached_;
  std::map<std::string, const onnx::TensorProto*> unseen_;
  Names operators_;
  std::vector<std::string> renamed_;
  std::vector<std::string> doubtful_;
  bool folded_ = false;
  Roles roles_;
};

}  // namespace

Roles FindRoles(const onnx::ModelProto& model) { return RoleFinder(model).Run(); }

}  // namespace ddp::engine
