#include "worker/engine/workload/objective.h"

#include "common/base/text.h"
#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/integers.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/workload/labels.h"

namespace ddp::engine {
namespace {

CrossEntropyOptions OptionsOf(const v1::JobSpec& spec) {
  const v1::LossOptions& given = spec.loss_options();
  return {static_cast<float>(given.label_smoothing()),
          given.has_ignore_index() ? static_cast<float>(given.ignore_index())
                                   : CrossEntropyOptions().ignore_index,
          spec.evaluation().top_k()};
}

Shape SampleShape(const Tensor& batch) { return {batch.shape().begin() + 1, batch.shape().end()}; }

// Without an output that says so, a cross-entropy's mean is over its labels, and others over
// samples.
Tensor CountOf(Graph& graph, const std::vector<std::string>& names,
               const std::vector<Tensor>& outputs, const Tensor& mean) {
  const size_t counted = std::ranges::find(names, "count") - names.begin();
  if (counted < names.size()) return outputs[counted].As(Element::kFloat);
  const auto divisor = graph.divisors.find(mean.value);
  if (divisor == graph.divisors.end()) return static_cast<double>(graph.samples);
  return {graph, divisor->second, Strided()};
}

Tensor ModelsOwnLoss(Graph& graph, const Model& model, const std::vector<Tensor>& outputs,
                     size_t scored, bool training) {
  const std::vector<std::string> names = model.output_names(training);
  const Tensor count = CountOf(graph, names, outputs, outputs[scored]);
  Require(outputs[scored].size() == 1 && count.size() == 1, "loss is model, but the output ",
          Quoted(names[scored]), " of ", model.path(), " has the shape ",
          FormatShape(outputs[scored].shape()),
          ". Return the batch's mean loss as one number, or name it in loss_options.output.");
  return OwnLoss(Reshape(outputs[scored], {}), Detach(Reshape(count, {})));
}

Tensor LoadInput(Graph& graph, int index, const Field& field, Element type) {
  if (!field.has_parts) {
    const Tensor x =
        Load(graph, index, field.shape, type == Element::kBool ? Element::kFloat : type);
    return Convert(x, type);
  }
  const Tensor parts = Load(graph, index, Appended(field.shape, kIntegerParts), Element::kFloat);
  return Convert(FromParts(parts, Element::kInt64), type);
}

// The last position has no label left.
Tensor Shifted(const Tensor& labels, float ignored) {
  const int64_t axis = labels.rank() - 1;
  Require(axis >= 1, "loss_options.shift_labels needs a sequence of labels for each sample.");
  return Concat({Slice(labels, axis, 1, labels.shape()[axis] - 1),
                 Broadcast(ignored, With(labels.shape(), axis, 1))},
                axis);
}

}  // namespace

std::vector<Slot> SlotsFor(const Model& model) {
  std::vector<Slot> slots;
  for (const ModelInput& input : model.inputs()) {
    slots.push_back(
        {input.name, {input.shape.begin() + 1, input.shape.end()}, input.type == Element::kFloat});
  }
  return slots;
}

std::vector<Tensor> Outputs(Graph& graph, const Model& model, const Dataset& data, bool training) {
  std::vector<Tensor> inputs;
  for (const ModelInput& input : model.inputs()) {
    const int field = static_cast<int>(inputs.size());
    inputs.push_back(LoadInput(graph, field, data.fields()[field], input.type));
  }
  return model.Forward(graph, inputs, training);
}

size_t ScoredOutput(const v1::JobSpec& spec, const Model& model, bool training) {
  const std::vector<std::string> names = model.output_names(training);
  const std::string& given = spec.loss_options().output();
  const std::string wanted = given.empty() ? model.output_names(true)[0] : given;
  const size_t found = std::ranges::find(names, wanted) - names.begin();
  Require(found < names.size(), "loss_options.output: ", model.path(), " has no output ",
          Quoted(wanted), training ? ". " : " in evaluation mode. ", Suggestion(wanted, names));
  return found;
}

Tensor AppendLoss(Graph& graph, const v1::JobSpec& spec, const Model& model, const Dataset& data,
                  const std::vector<Tensor>& outputs, bool training) {
  graph.naming = "loss";
  const size_t scored = ScoredOutput(spec, model, training);
  if (spec.loss() == "model") return ModelsOwnLoss(graph, model, outputs, scored, training);
  const Tensor& output = outputs[scored];
  Require(output.rank() > 0 && output.shape()[0] == graph.samples && output.size() > 0,
          "model: ", model.path(), ": for ", Count(graph.samples, "sample"),
          " its output has the shape ", FormatShape(output.shape()),
          ". It must begin with the batch; check its reshapes against the data's shape, or set "
          "loss: model.");
  const Field& field = data.fields().back();
  const Tensor labels =
      Load(graph, static_cast<int>(data.fields().size()) - 1, field.shape, Element::kFloat);
  const auto require_fit = [&](bool fits, const char* advice) {
    Require(fits, field.name, ": a sample's labels have the shape ", FormatShape(field.shape),
            ", but the model's output has ", FormatShape(SampleShape(output)), ". ", advice);
  };
  if (spec.loss() != "cross_entropy") {
    require_fit(WithoutOnes(field.shape) == WithoutOnes(SampleShape(output)) ||
                    (labels.size() == output.size() && std::min(labels.rank(), output.rank()) == 2),
                "This loss needs a label for each output.");
    const Tensor targets = Reshape(labels, output.shape());
    return spec.loss() == "mse" ? SquaredError(output, targets)
                                : BinaryCrossEntropy(output, targets);
  }
  const std::optional<int64_t> axis = ChooseClassAxis(graph, spec, output, labels.shape());
  require_fit(
      axis.has_value(),
      "cross_entropy needs class numbers, and one more axis in the output for the classes.");
  const int64_t classes = output.shape()[*axis];
  const auto& weights = spec.loss_options().class_weights();
  Require(classes > 1 && classes <= kLargestIndex, "model: ", model.path(), ": it scores ",
          Count(classes, "class"), ". cross_entropy takes 2 to ", WithCommas(kLargestIndex),
          "; for one score, use binary_cross_entropy or mse.");
  Require(weights.empty() || weights.size() == classes, "loss_options.class_weights has ",
          weights.size(), " values, but the model has ", Count(classes, "class"),
          ". Give one for each.");
  const CrossEntropyOptions options = OptionsOf(spec);
  const bool shifts = spec.loss_options().shift_labels() && !spec.data().has_tokens();
  return CrossEntropy(graph, output, *axis, shifts ? Shifted(labels, options.ignore_index) : labels,
                      {weights.begin(), weights.end()}, options);
}

void CheckValues(const Graph& graph, const v1::JobSpec& spec, const Model& model,
                 const Dataset& data) {
  for (const auto& [field, limit] : graph.index_limits) {
    Must(data.CheckIndices(
        field, limit, std::nullopt, "index",
        absl::StrCat("the model looks it up among ", WithCommas(limit), " entries. Check the ",
                     spec.data().has_tokens() ? "tokenizer and data.tokens.dtype." : "data.")));
  }
  const size_t labels = model.inputs().size();
  if (labels == data.fields().size()) return;
  CheckShift(spec, model, data);
  if (spec.loss() == "binary_cross_entropy") Must(data.CheckProbabilities(labels));
  for (const Node& node : graph.nodes) {
    if (node.op != Op::kCrossEntropy) continue;
    const int64_t classes = node.slab.length;
    // A stray folder or a misspelt name shows best among the others.
    const std::vector<std::string>& names = data.source().schema.classes;
    Require(std::ssize(names) <= classes, data.fields()[labels].name, " has ",
            Count(std::ssize(names), "class"), ", but the model has ", classes,
            ". Correct the names, or widen the model's last layer. They are ", Listed(names), ".");
    Must(data.CheckIndices(
        labels, classes, node.loss.ignore_index, "label",
        absl::StrCat("the model has ", Count(classes, "class"), ". Use labels from 0 to ",
                     classes - 1, ", or widen the model's last layer.")));
  }
}

}  // namespace ddp::engine
