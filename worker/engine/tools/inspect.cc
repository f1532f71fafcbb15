#include "worker/engine/tools/inspect.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>

#include "common/base/text.h"
#include "common/job/json.h"
#include "ddp/v1/model_tools.pb.h"
#include "worker/engine/backend/cpu/cpu_device.h"
#include "worker/engine/graph/loss.h"
#include "worker/engine/graph/passes.h"
#include "worker/engine/onnx/model.h"

namespace ddp::engine {
namespace {

using ModelReport = v1::ModelReport;

void Describe(ModelReport::Tensor& entry, const std::string& name, const Shape& shape,
              const char* kind) {
  entry.set_name(Printable(name));
  entry.mutable_shape()->Add(shape.begin(), shape.end());
  entry.set_kind(kind);
}

const char* NameOf(Element type) {
  return type == Element::kFloat ? "float" : type == Element::kBool ? "bool" : "integer";
}

// From a training step on a small micro-batch, with a stand-in for the loss.
void Measure(const Model& model, const Shape& given, ModelReport& report) {
  constexpr int64_t kSamples = 16;
  const int64_t exported = model.inputs()[0].shape[0];
  Graph graph = {.samples = exported > 0 ? exported : kSamples};
  std::vector<Tensor> inputs;
  for (const ModelInput& input : model.inputs()) {
    Shape shape(input.shape.begin() + 1, input.shape.end());
    for (size_t i = 0; i < shape.size(); ++i) {
      Require(shape[i] > 0 || given.size() == shape.size(), "the input ", Quoted(input.name),
              " has open sizes. For FLOPs and memory, give one sample's shape with --shape.");
      if (shape[i] < 0) shape[i] = given[i];
    }
    inputs.push_back(Load(graph, static_cast<int>(inputs.size()), shape, input.type));
  }
  const std::vector<Tensor> outputs = model.Forward(graph, inputs, true);
  for (size_t i = 0; i < outputs.size(); ++i) {
    Shape shape = outputs[i].shape();
    if (!shape.empty() && shape[0] == graph.samples) shape[0] = exported;
    Describe(*report.add_outputs(), model.output_names(true)[i], shape, NameOf(outputs[i].type));
  }
  report.set_forward_flops(2 * MultiplyAdds(graph) / graph.samples);
  FinishWithGradients(graph, SquaredError(outputs[0], 0), model.trained_size());
  report.set_training_flops(2 * MultiplyAdds(graph) / graph.samples);
  const std::unique_ptr<Device> cpu = Must(OpenCpuDevice(1));
  report.set_activation_bytes(Must(cpu->Compile(graph))->workspace_bytes() / graph.samples);
}

std::string Section(const char* title,
                    const google::protobuf::RepeatedPtrField<ModelReport::Tensor>& tensors) {
  size_t width = 0;
  for (const ModelReport::Tensor& tensor : tensors) width = std::max(width, tensor.name().size());
  std::string text = tensors.empty() ? "" : absl::StrCat(title, ":\n");
  for (const ModelReport::Tensor& tensor : tensors) {
    absl::StrAppendFormat(&text, "  %-*s  %-9s  %s\n", width, tensor.name(), tensor.kind(),
                          FormatShape({tensor.shape().begin(), tensor.shape().end()}));
  }
  return text;
}

std::string InWords(const ModelReport& report) {
  std::string text =
      absl::StrCat(Section("parameters", report.parameters()), Section("inputs", report.inputs()),
                   Section("outputs", report.outputs()), "opset ", report.opset(), "; ",
                   Count(report.trained_parameters(), "trained parameter"), ", ",
                   WithCommas(report.frozen_parameters()), " frozen\n");
  if (report.has_activation_bytes()) {
    absl::StrAppend(&text, "FLOPs a sample: ", WithCommas(report.forward_flops()), " forward, ",
                    WithCommas(report.training_flops()), " in training\n");
  }
  absl::StrAppend(
      &text, "memory: ", FormatBytes(report.weight_bytes()), " of weights",
      report.has_activation_bytes() ? ", and " + FormatBytes(report.activation_bytes()) +
                                          " of activations a sample in a micro-batch"
                                    : "",
      "\nunsupported operators: ",
      report.unsupported_operators().empty() ? "none"
                                             : absl::StrJoin(report.unsupported_operators(), ", "));
  for (const std::string& warning : report.warnings())
    absl::StrAppend(&text, "\nwarning: ", warning);
  return text;
}

}  // namespace

absl::Status Inspect(const std::string& path, const std::vector<std::string>& sizes, bool json,
                     std::ostream& out) {
  Shape given;
  for (const std::string& size : sizes) {
    if (!absl::SimpleAtoi(size, &given.emplace_back()))
      return BadInput(Quoted(size), " is no size.");
  }
  DDP_ASSIGN_OR_RETURN(const Model model, Model::Load(path, {}));
  ModelReport report;
  report.set_opset(model.opset());
  for (const ModelInput& input : model.inputs())
    Describe(*report.add_inputs(), input.name, input.shape, NameOf(input.type));
  for (const Parameter& each : model.parameters())
    Describe(*report.add_parameters(), each.name, each.shape,
             each.statistic ? "statistic"
             : each.frozen  ? "frozen"
                            : "trained");
  report.set_trained_parameters(model.CountParameters(false));
  report.set_frozen_parameters(model.CountParameters(true));
  report.set_weight_bytes(std::ssize(model.weights()) * int64_t{sizeof(float)});
  for (const auto& [name, node] : model.unsupported())
    report.add_unsupported_operators(Printable(name));
  for (const std::string& warning : model.warnings()) report.add_warnings(Printable(warning));
  if (model.unsupported().empty()) {
    if (const absl::Status measured = Catching([&] { Measure(model, given, report); });
        !measured.ok())
      report.add_warnings(Printable(measured.message()));
  }
  out << (json ? ToJson(report, JsonStyle::kIndented) : InWords(report)) << '\n';
  return absl::OkStatus();
}

}  // namespace ddp::engine
