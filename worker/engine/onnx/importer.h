#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/layers.h"
#include "worker/engine/graph/picking.h"

namespace ddp::engine {

class Rebatcher;
using Tensors = std::vector<Tensor>;

// Adds an ONNX graph's nodes to a Graph. Operators' rules see it with one node current, and return
// that node's outputs. It reports errors as InputError.
class Importer {
 public:
  Importer(Graph& graph, const onnx::ModelProto& model);

  void Define(const std::string& name, Tensor tensor);
  // Makes the BatchNorm with this running mean use and track the micro-batch's statistics.
  void Track(const std::string& name) { tracked_.insert(name); }
  // Initializers that were not defined are constants. `rebatcher` may be null.
  Tensors Run(Rebatcher* rebatcher);

  Graph& graph() const { return graph_; }
  int64_t opset() const { return opset_; }
  // In a few corners, PyTorch means something else by an operator than ONNX says.
  bool from_pytorch() const { return from_pytorch_; }
  const onnx::NodeProto& node() const { return *node_; }
  bool Tracks(int input) const { return tracked_.contains(node_->input(input)); }
  bool WantsOutput(int index) const;
  // The shape that a Reshape or an Expand really means by `target`.
  Shape Rebatched(const Shape& target) const;
  std::map<std::string, Tensors>& sequences() { return sequences_; }

  bool Has(int input) const { return input < std::ssize(inputs_) && inputs_[input]; }
  const Tensor& operator[](int input) const;
  MaybeTensor Optional(int input) const { return Has(input) ? inputs_[input] : std::nullopt; }
  Tensors All() const;
  // The first input of the node that gave this input, if that node is such an operator.
  MaybeTensor Behind(int input, absl::string_view op_type) const;
  // Of an input that must not depend on samples or weights.
  std::vector<double> Numbers(int input) const;
  double Number(int input, double fallback) const;
  Shape Integers(int input) const;
  // Many settings were attributes in older opsets, and are inputs now.
  std::optional<Shape> Setting(int input, absl::string_view attribute) const;

  // Null if the node lacks it.
  const onnx::AttributeProto* Attribute(absl::string_view name) const;
  int64_t Int(absl::string_view name, int64_t fallback) const;
  float Float(absl::string_view name, float fallback) const;
  std::string Text(absl::string_view name, const std::string& fallback) const;
  Shape Ints(absl::string_view name, const Shape& fallback) const;
  // The attribute "axis", of the first input.
  int64_t AxisOr(int64_t fallback) const {
    return Position(Int("axis", fallback), (*this)[0].rank());
  }

 private:
  const Tensor& Find(const std::string& name);
  void ImportNode();

  Graph& graph_;
  int64_t opset_;
  bool from_pytorch_;
  const onnx::GraphProto* source_;
  std::map<std::string, const onnx::NodeProto*> producers_;
  Rebatcher* rebatcher_ = nullptr;
  std::map<std::string, Tensor> tensors_;
  std::map<std::string, Tensors> sequences_;
  std::set<std::string> tracked_;
  std::set<std::string> wanted_;
  const onnx::NodeProto* node_ = nullptr;
  std::vector<MaybeTensor> inputs_;
};

// A rule's outputs.
struct Outputs {
  Outputs(Tensor only) : all{std::move(only)} {}   // NOLINT(google-explicit-constructor)
  Outputs(Tensors some) : all(std::move(some)) {}  // NOLINT(google-explicit-constructor)
  Tensors all;
};
using ImportRule = std::function<Outputs(Importer&)>;
using ImportRules = std::map<std::string, ImportRule>;

ImportRules ElementwiseRules();
ImportRules ShapeRules();
ImportRules IndexingRules();
ImportRules ReductionRules();
ImportRules MatmulRules();
ImportRules NormalizationRules();
ImportRules WindowRules();
ImportRules ResizeRules();
ImportRules RandomRules();
ImportRules EinsumRules();
ImportRules RecurrentRules();
ImportRules GridSampleRules();

// Distinct, and counted from 0.
Shape AxesOf(const Shape& given, int64_t rank);

std::vector<std::string> SupportedOperators();
// Those of `graph` that have no rule, each with the name of its first node.
std::map<std::string, std::string> UnsupportedOperators(const onnx::GraphProto& graph);
int64_t OpsetOf(const onnx::ModelProto& model);

}  // namespace ddp::engine
