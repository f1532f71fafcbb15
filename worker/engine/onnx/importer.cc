#include "worker/engine/onnx/importer.h"

#include "common/base/text.h"
#include "worker/engine/onnx/rebatch.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

const ImportRules& AllRules() {
  static const ImportRules rules = [] {
    ImportRules all;
    for (const auto family : {ElementwiseRules, ShapeRules, IndexingRules, ReductionRules,
                              MatmulRules, NormalizationRules, WindowRules, ResizeRules,
                              RandomRules, EinsumRules, RecurrentRules, GridSampleRules}) {
      all.merge(family());
    }
    return all;
  }();
  return rules;
}

bool IsStandard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

std::string OperatorOf(const onnx::NodeProto& node) {
  return IsStandard(node.domain()) ? node.op_type()
                                   : absl::StrCat(node.domain(), ".", node.op_type());
}

}  // namespace

std::vector<std::string> SupportedOperators() {
  std::vector<std::string> names;
  for (const auto& [name, rule] : AllRules()) names.push_back(name);
  return names;
}

std::map<std::string, std::string> UnsupportedOperators(const onnx::GraphProto& graph) {
  std::map<std::string, std::string> missing;
  for (const onnx::NodeProto& node : graph.node()) {
    if (!AllRules().contains(OperatorOf(node))) missing.emplace(OperatorOf(node), node.name());
  }
  return missing;
}

int64_t OpsetOf(const onnx::ModelProto& model) {
  for (const auto& opset : model.opset_import()) {
    if (IsStandard(opset.domain())) return opset.version();
  }
  return 0;
}

Shape AxesOf(const Shape& given, int64_t rank) {
  Shape axes;
  for (const int64_t axis : given) {
    axes.push_back(Position(axis, rank));
    Require(std::count(axes.begin(), axes.end(), axes.back()) == 1, "it names the axis ", axis,
            " twice.");
  }
  return axes;
}

Importer::Importer(Graph& graph, const onnx::ModelProto& model)
    : graph_(graph),
      opset_(OpsetOf(model)),
      from_pytorch_(model.producer_name() == "pytorch"),
      source_(&model.graph()) {}

void Importer::Define(const std::string& name, Tensor tensor) {
  Require(tensors_.emplace(name, std::move(tensor)).second, Quoted(name),
          " is defined twice. Export the model again.");
}

Tensors Importer::Run(Rebatcher* rebatcher) {
  const onnx::GraphProto& source = *source_;
  rebatcher_ = rebatcher;
  for (const auto& output : source.output()) wanted_.insert(output.name());
  for (const auto& next : source.node()) wanted_.insert(next.input().begin(), next.input().end());
  for (const onnx::NodeProto& next : source.node()) {
    node_ = &next;
    graph_.naming = next.name();
    Inside(absl::StrCat(next.op_type(), " node ", Quoted(next.name())), [&] { ImportNode(); });
  }
  Tensors outputs;
  for (const auto& output : source.output()) outputs.push_back(Find(output.name()));
  return outputs;
}

const Tensor& Importer::Find(const std::string& name) {
  if (!tensors_.contains(name)) {
    const onnx::TensorProto* stored = FindInitializer(*source_, name);
    Require(stored != nullptr, "no earlier node gives the tensor ", Quoted(name),
            ". Export the model again.");
    Define(name, ReadConstant(*stored));
  }
  return tensors_.at(name);
}

void Importer::ImportNode() {
  Require(!node_->output().empty(), "it has no output. Export the model again.");
  inputs_.clear();
  for (const std::string& name : node_->input()) {
    inputs_.push_back(name.empty() || sequences_.contains(name) ? MaybeTensor() : Find(name));
  }
  if (rebatcher_ != nullptr) rebatcher_->Before(*node_, inputs_);
  const Tensors outputs = AllRules().at(OperatorOf(*node_))(*this).all;
  if (rebatcher_ != nullptr) rebatcher_->After(*node_, inputs_, outputs);
  for (int i = 0; i < node_->output_size(); ++i) {
    if (!WantsOutput(i) || sequences_.contains(node_->output(i))) continue;
    Require(i < std::ssize(outputs), "its output ", i, " is not supported.");
    Define(node_->output(i), outputs[i]);
    producers_[node_->output(i)] = node_;
  }
}

bool Importer::WantsOutput(int index) const {
  return index < node_->output_size() && !node_->output(index).empty() &&
         wanted_.contains(node_->output(index));
}

Shape Importer::Rebatched(const Shape& target) const {
  return rebatcher_ == nullptr ? target : rebatcher_->Target(*node_, (*this)[0], target);
}

const Tensor& Importer::operator[](int input) const {
  Require(Has(input), "input ", input, " is missing. Export the model again.");
  return *inputs_[input];
}

Tensors Importer::All() const {
  Tensors all = {(*this)[0]};
  for (int i = 1; i < std::ssize(inputs_); ++i) all.push_back((*this)[i]);
  return all;
}

MaybeTensor Importer::Behind(int input, absl::string_view op_type) const {
  const auto producer = producers_.find(node_->input(input));
  if (producer == producers_.end() || producer->second->op_type() != op_type) return std::nullopt;
  return tensors_.at(producer->second->input(0));
}

std::vector<double> Importer::Numbers(int input) const {
  const Tensor& tensor = (*this)[input];
  Require(tensor.known != nullptr, "its input ", Quoted(node_->input(input)),
          " depends on the samples or the weights, but it must be a constant.");
  return tensor.Numbers();
}

double Importer::Number(int input, double fallback) const {
  if (!Has(input)) return fallback;
  const std::vector<double> numbers = Numbers(input);
  Require(numbers.size() == 1, "its input ", Quoted(node_->input(input)), " must be one number.");
  return numbers[0];
}

// ONNX writes "to the end" as the largest integer. This leaves room to compute with it.
Shape Importer::Integers(int input) const {
  Shape integers;
  for (const double number : Numbers(input))
    integers.push_back(std::isnan(number) ? 0 : std::llround(std::clamp(number, -0x1p60, 0x1p60)));
  return integers;
}

std::optional<Shape> Importer::Setting(int input, absl::string_view attribute) const {
  if (Has(input)) return Integers(input);
  return Attribute(attribute) == nullptr ? std::optional<Shape>() : Ints(attribute, {});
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

std::string Importer::Text(absl::string_view name, const std::string& fallback) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? fallback : attribute->s();
}

Shape Importer::Ints(absl::string_view name, const Shape& fallback) const {
  const onnx::AttributeProto* attribute = Attribute(name);
  if (attribute == nullptr) return fallback;
  Shape integers;
  for (const int64_t number : attribute->ints())
    integers.push_back(std::clamp(number, -(int64_t{1} << 60), int64_t{1} << 60));
  return integers;
}

}  // namespace ddp::engine
