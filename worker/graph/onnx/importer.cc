#include "worker/graph/onnx/importer.h"

#include <set>

#include "common/text.h"
#include "worker/graph/onnx/tensors.h"

namespace ddp {
namespace {

// Kernels index a micro-batch's tensors with 32 bits, after rounding the samples up to a vector.
constexpr int64_t kLargestTensor = std::numeric_limits<int32_t>::max();
constexpr int64_t kWidestVector = 16;

const ImportRules& AllRules() {
  static const ImportRules rules = [] {
    ImportRules all = LayerRules();
    all.merge(ShapeRules());
    return all;
  }();
  return rules;
}

std::string OperatorName(const onnx::NodeProto& node) {
  const bool standard = node.domain().empty() || node.domain() == "ai.onnx";
  return standard ? node.op_type() : absl::StrCat(node.domain(), ".", node.op_type());
}

}  // namespace

absl::Status CheckOperators(const onnx::GraphProto& graph) {
  std::set<std::string> missing;
  for (const onnx::NodeProto& node : graph.node()) {
    if (!AllRules().contains(OperatorName(node))) missing.insert(OperatorName(node));
  }
  if (missing.empty()) return absl::OkStatus();
  const auto name = [](std::string* out, const auto& rule) { out->append(rule.first); };
  return BadInput("unsupported operators: ", absl::StrJoin(missing, ", "),
                  ". Build the model from: ", absl::StrJoin(AllRules(), ", ", name), ".");
}

Importer::Importer(int64_t samples, int64_t exported_batch) : exported_batch_(exported_batch) {
  graph_.samples = samples;
}

absl::StatusOr<Graph> Importer::Run(const onnx::GraphProto& source, const std::string& input_name,
                                    const Shape& input_shape,
                                    const std::vector<Parameter>& parameters) {
  for (const Parameter& parameter : parameters) {
    const ValueId value = graph_.AddValue({.size = Volume(parameter.shape),
                                           .per_sample = false,
                                           .storage = Storage::kWeights,
                                           .offset = parameter.offset});
    tensors_[parameter.name] = {Tensor::kWeight, parameter.shape, value};
  }
  for (const onnx::TensorProto& tensor : source.initializer()) {
    if (!IsInteger(tensor)) continue;
    DDP_ASSIGN_OR_RETURN(std::vector<int64_t> integers, ReadIntegers(tensor));
    tensors_[tensor.name()] = {.shape = ShapeOf(tensor), .integers = std::move(integers)};
  }
  Shape batch = input_shape;
  batch.insert(batch.begin(), samples());
  DDP_ASSIGN_OR_RETURN(tensors_[input_name], Emit({.op = Op::kLoadSamples}, batch));

  for (const onnx::NodeProto& next : source.node()) {
    DDP_RETURN_IF_ERROR(
        Within(absl::StrCat(next.op_type(), " node ", Quoted(next.name())), ImportNode(next)));
  }

  const Tensor& output = tensors_[source.output(0).name()];
  if (output.kind != Tensor::kActivation || output.shape.size() != 2) {
    return BadInput("its output has the shape ", FormatShape(output.shape),
                    ", but cross_entropy needs [batch, classes]. End it with a linear layer.");
  }
  graph_.logits = output.value;
  return std::move(graph_);
}

absl::Status Importer::ImportNode(const onnx::NodeProto& source) {
  node_ = &source;
  if (source.output().empty()) return BadInput("it has no output. Export the model again.");
  DDP_ASSIGN_OR_RETURN(Tensor output, AllRules().at(source.op_type())(*this));
  if (!tensors_.emplace(source.output(0), std::move(output)).second) {
    return BadInput(Quoted(source.output(0)), " is defined twice. Export the model again.");
  }
  return absl::OkStatus();
}

bool Importer::HasInput(int index) const {
  return index < node_->input_size() && !node_->input(index).empty();
}

absl::StatusOr<Tensor> Importer::Input(int index) const {
  if (!HasInput(index)) return BadInput("input ", index, " is missing. Export the model again.");
  const auto found = tensors_.find(node_->input(index));
  if (found != tensors_.end()) return found->second;
  return BadInput("its input ", Quoted(node_->input(index)),
                  " is not the first output of an earlier node.");
}

absl::StatusOr<Tensor> Importer::Input(int index, Tensor::Kind kind) const {
  DDP_ASSIGN_OR_RETURN(Tensor tensor, Input(index));
  if (tensor.kind == kind) return tensor;
  constexpr const char* kNames[] = {"computed from the samples", "a weight", "a list of sizes"};
  return BadInput("its input ", Quoted(node_->input(index)), " is ", kNames[tensor.kind],
                  ", which is not supported here. It must be ", kNames[kind], ".");
}

const onnx::AttributeProto* Importer::Attribute(absl::string_view name) const {
  for (const onnx::AttributeProto& attribute : node_->attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

int64_t Importer::Int(absl::string_view name, int64_t fallback) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? fallback : attribute->i();
}

float Importer::Float(absl::string_view name, float fallback) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? fallback : attribute->f();
}

std::vector<int64_t> Importer::Ints(absl::string_view name,
                                    const std::vector<int64_t>& fallback) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  if (attribute == nullptr) return fallback;
  return {attribute->ints().begin(), attribute->ints().end()};
}

absl::StatusOr<Tensor> Importer::Emit(Node node, const Shape& shape, int outputs) {
  Shape padded = shape;
  padded[0] = RoundUp(shape[0], kWidestVector);
  if (Volume(padded) > kLargestTensor) {
    return BadInput("a tensor of the shape ", FormatShape(shape), " exceeds the limit of ",
                    WithCommas(kLargestTensor), " values. Use a smaller micro_batch.");
  }
  node.name = node_ == nullptr ? "input" : node_->name();
  for (int i = 0; i < outputs; ++i) {
    node.outputs.push_back(graph_.AddValue({.size = Volume(shape) / samples()}));
  }
  return Tensor{Tensor::kActivation, shape, graph_.nodes.emplace_back(std::move(node)).outputs[0]};
}

}  // namespace ddp
