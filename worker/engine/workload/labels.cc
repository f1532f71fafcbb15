#include "worker/engine/workload/labels.h"

#include "common/base/text.h"
#include "worker/engine/graph/loss.h"

namespace ddp::engine {
namespace {

const Node* WriterOf(const Graph& graph, ValueId value) {
  const auto writer = std::ranges::find_if(graph.nodes, [&](const Node& node) {
    return !node.outputs.empty() && node.outputs[0] == value;
  });
  return writer == graph.nodes.end() ? nullptr : &*writer;
}

// Whether `axis` holds the features of the model's last layer, as classes nearly always do.
bool IsLastLayersAxis(const Graph& graph, const Tensor& logits, int64_t axis) {
  const Node* node = WriterOf(graph, logits.value);
  while (node != nullptr && node->op == Op::kMap) {
    const Node& map = *std::exchange(node, nullptr);
    for (size_t i = 0; node == nullptr && i < map.inputs.size(); ++i) {
      if (graph.ReadsFlat(map, i)) node = WriterOf(graph, map.inputs[i]);
    }
  }
  if (node == nullptr || (node->op != Op::kLinear && node->op != Op::kConv)) return false;
  const bool innermost = node->op == Op::kLinear || node->window.channels_last;
  return logits.at.strides[axis] == (innermost ? 1 : node->window.out_area());
}

constexpr char kAxisAdvice[] =
    "Set loss_options.class_axis to 1, as PyTorch's cross_entropy has it, or to -1 for the last.";

}  // namespace

std::optional<int64_t> ChooseClassAxis(const Graph& graph, const v1::JobSpec& spec,
                                       const Tensor& logits, const Shape& labels) {
  if (spec.loss_options().has_class_axis()) {
    const int64_t axis = Inside("loss_options.class_axis", [&] {
      return Position(spec.loss_options().class_axis(), logits.rank());
    });
    return axis > 0 && FitsLabels(logits.shape(), axis, labels) ? std::optional(axis)
                                                                : std::nullopt;
  }
  const Shape axes = ClassAxes(logits.shape(), labels);
  if (axes.empty()) return std::nullopt;
  Require(axes.size() == 1 || IsLastLayersAxis(graph, logits, axes[0]), "model: ", spec.model(),
          ": two axes of its output could count the classes, since both have the size ",
          logits.shape()[1], ". ", kAxisAdvice);
  return axes[0];
}

void CheckShift(const v1::JobSpec& spec, const Model& model, const Dataset& data) {
  constexpr int64_t kSamplesCompared = 256;
  if (spec.loss() != "cross_entropy" || spec.loss_options().has_shift_labels() ||
      spec.data().has_tokens())
    return;
  const Field& labels = data.fields().back();
  const int64_t length = Volume(labels.shape);
  const auto ignored = static_cast<float>(
      spec.loss_options().has_ignore_index() ? spec.loss_options().ignore_index() : -100);
  for (size_t i = 0; length > 1 && i < model.inputs().size(); ++i) {
    const Field& tokens = data.fields()[i];
    if (!IsInteger(model.inputs()[i].type) || tokens.shape != labels.shape) continue;
    std::vector<float> given(length);
    std::vector<float> wanted(length);
    bool copied = true;
    for (int64_t row = 0; copied && row < std::min(kSamplesCompared, data.stored_rows()); ++row) {
      tokens.array.ReadRow(row, given.data());
      labels.array.ReadRow(row, wanted.data());
      copied = std::ranges::equal(given, wanted,
                                  [&](float a, float b) { return a == b || b == ignored; });
    }
    Require(!copied, labels.name, ": the labels equal the model's input ",
            Quoted(model.inputs()[i].name),
            ", so it would only learn to copy that. Set loss_options.shift_labels: true to predict "
            "each next token, or false if copying is the task.");
  }
}

std::vector<std::string> LossWarnings(const Graph& graph, const v1::JobSpec& spec,
                                      const Model& model, const Dataset& data,
                                      const Tensor& output) {
  std::vector<std::string> warnings;
  const Node* last = WriterOf(graph, output.value);
  const auto twice = [&](const char* function) {
    warnings.push_back(
        absl::StrCat("model: ", model.path(), " ends in a ", function, ", and ", spec.loss(),
                     " applies a second one, which slows learning. Let it return the logits."));
  };
  if (spec.loss() == "binary_cross_entropy" && last != nullptr && last->op == Op::kMap &&
      last->expr.steps[last->expr.results[0]].fn == Fn::kSigmoid)
    twice("sigmoid");
  if (spec.loss() == "cross_entropy") {
    if (last != nullptr && last->op == Op::kSoftmax && !last->logarithm) twice("softmax");
    Shape labels = data.fields().back().shape;
    labels.insert(labels.begin(), graph.samples);
    const Shape axes = ClassAxes(output.shape(), labels);
    if (axes.size() > 1 && !spec.loss_options().has_class_axis() && !spec.data().has_tokens()) {
      warnings.push_back(absl::StrCat("model: ", model.path(),
                                      ": two axes of its output could count the "
                                      "classes. Axis ",
                                      axes[0], " is taken, which its last layer makes. ",
                                      kAxisAdvice));
    }
  }
  if (spec.loss() == "model" && spec.data().has_tokens() &&
      !spec.loss_options().has_shift_labels() && model.inputs().front().name == "input_ids" &&
      model.inputs().back().name == "labels") {
    warnings.emplace_back(
        "data.tokens gives each token the next one as its label, and Hugging Face's language "
        "models "
        "shift their labels again. For those, set loss_options.shift_labels: false; otherwise "
        "true.");
  }
  return warnings;
}

}  // namespace ddp::engine
