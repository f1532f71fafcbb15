#include "worker/engine/workload/objective.h"

#include "common/base/text.h"
#include "worker/engine/graph/loss.h"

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

Tensor ModelsOwnLoss(const Graph& graph, const Model& model, const std::vector<Tensor>& outputs,
                     size_t scored) {
  const std::vector<std::string>& names = model.output_names();
  const size_t counted = std::find(names.begin(), names.end(), "count") - names.begin();
  const Tensor count =
      counted < names.size() ? outputs[counted] : static_cast<double>(graph.samples);
  Require(outputs[scored].size() == 1 && count.size() == 1, "loss is model, but the output ",
          Quoted(names[scored]), " of ", model.path(), " has the shape ",
          FormatShape(outputs[scored].shape()),
          ". Return the batch's mean loss as one number, or name it in loss_options.output.");
  return OwnLoss(Reshape(outputs[scored], {}), Reshape(count, {}));
}

}  // namespace

std::vector<Tensor> Outputs(Graph& graph, const Model& model, const Dataset& data, bool training) {
  std::vector<Tensor> inputs;
  for (const ModelInput& input : model.inputs()) {
    const int field = static_cast<int>(inputs.size());
    inputs.push_back(Load(graph, field, data.fields()[field].shape, input.type));
  }
  return model.Forward(graph, inputs, training);
}

size_t ScoredOutput(const v1::JobSpec& spec, const Model& model) {
  const std::vector<std::string>& names = model.output_names();
  const std::string& wanted = spec.loss_options().output();
  const size_t found = std::find(names.begin(), names.end(), wanted) - names.begin();
  Require(wanted.empty() || found < names.size(), "loss_options.output: ", model.path(),
          " has no output ", Quoted(wanted), ". ", Suggestion(wanted, names));
  return wanted.empty() ? 0 : found;
}

Tensor AppendLoss(Graph& graph, const v1::JobSpec& spec, const Model& model, const Dataset& data,
                  const std::vector<Tensor>& outputs) {
  graph.naming = "loss";
  const size_t scored = ScoredOutput(spec, model);
  if (spec.loss() == "model") return ModelsOwnLoss(graph, model, outputs, scored);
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
  const std::optional<int64_t> axis = ClassAxis(output.shape(), labels.shape());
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
  return CrossEntropy(graph, output, *axis, labels, {weights.begin(), weights.end()},
                      OptionsOf(spec));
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
  if (spec.loss() == "binary_cross_entropy") Must(data.CheckProbabilities(labels));
  for (const Node& node : graph.nodes) {
    if (node.op != Op::kCrossEntropy) continue;
    const int64_t classes = node.slab.length;
    // A stray folder or a misspelt name shows best among the others.
    const std::vector<std::string>& names = data.source().schema.classes;
    std::string listed;
    for (size_t i = 0; i < std::min<size_t>(names.size(), 30); ++i)
      absl::StrAppend(&listed, " ", Quoted(names[i]));
    Require(std::ssize(names) <= classes, data.fields()[labels].name, " has ",
            Count(std::ssize(names), "class"), ", but the model has ", classes,
            ". Correct the names, or widen the model's last layer. They begin:", listed);
    Must(data.CheckIndices(
        labels, classes, node.loss.ignore_index, "label",
        absl::StrCat("the model has ", Count(classes, "class"), ". Use labels from 0 to ",
                     classes - 1, ", or widen the model's last layer.")));
  }
}

}  // namespace ddp::engine
