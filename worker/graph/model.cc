#include "worker/graph/model.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include <onnx/onnx_pb.h>

#include "common/files.h"
#include "common/text.h"
#include "worker/graph/memory_plan.h"
#include "worker/graph/onnx/importer.h"
#include "worker/graph/onnx/tensors.h"

namespace ddp {
namespace {

// Protobuf cannot hold more, and model.onnx is written as one message.
constexpr int64_t kLargestModel = 2'000'000'000;
constexpr int kMostNodes = 20'000;

void RemoveUnusedNodes(onnx::GraphProto& graph) {
  std::set<std::string> used = {graph.output(0).name()};
  for (int i = graph.node_size() - 1; i >= 0; --i) {
    const onnx::NodeProto& node = graph.node(i);
    if (std::any_of(node.output().begin(), node.output().end(),
                    [&](const std::string& name) { return used.contains(name); })) {
      used.insert(node.input().begin(), node.input().end());
    } else {
      graph.mutable_node()->DeleteSubrange(i, 1);
    }
  }
}

// PyTorch's older exporter stores equal parameters (say, two zero biases) once, and names the
// others through Identity nodes. They train apart, so each becomes an initializer again.
void SeparateMergedInitializers(onnx::GraphProto& graph) {
  for (int i = 0; i < graph.node_size(); ++i) {
    const onnx::NodeProto& node = graph.node(i);
    if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1) continue;
    const onnx::TensorProto* original = FindInitializer(graph, node.input(0));
    if (original == nullptr) continue;
    onnx::TensorProto& copy = *graph.add_initializer() = *original;
    copy.set_name(node.output(0));
    graph.mutable_node()->DeleteSubrange(i--, 1);
  }
}

Shape DeclaredShape(const onnx::ValueInfoProto& input) {
  Shape shape;
  for (const auto& dimension : input.type().tensor_type().shape().dim()) {
    shape.push_back(dimension.dim_value() > 0 ? dimension.dim_value() : -1);
  }
  return shape;
}

Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

absl::StatusOr<Model> Model::Load(const std::string& path) {
  Model model;
  model.path_ = path;
  model.proto_ = std::make_shared<onnx::ModelProto>();
  {
    DDP_ASSIGN_OR_RETURN(const std::string bytes, Within("model", ReadFile(path, kLargestModel)));
    if (!model.proto_->ParseFromString(bytes) || model.proto_->graph().node().empty()) {
      return BadInput("model: ", path, " is not an ONNX file, or it is truncated. ",
                      "Write one with torch.onnx.export; torch.save's files are another format.");
    }
    model.file_digest_ = Digest().Add(bytes).Hex();
  }
  DDP_RETURN_IF_ERROR(Within("model: " + path, model.Read()));
  return model;
}

absl::Status Model::Read() {
  onnx::GraphProto& graph = *proto_->mutable_graph();
  if (graph.node_size() > kMostNodes) {
    return BadInput("it has ", Count(graph.node_size(), "node"), "; the limit is ",
                    WithCommas(kMostNodes), ".");
  }
  if (graph.output_size() == 1) RemoveUnusedNodes(graph);
  DDP_RETURN_IF_ERROR(CheckOperators(graph));
  DDP_RETURN_IF_ERROR(
      InlineExternalData(graph, std::filesystem::path(path_).parent_path(), kLargestModel));
  SeparateMergedInitializers(graph);

  std::vector<const onnx::ValueInfoProto*> inputs;
  for (const onnx::ValueInfoProto& input : graph.input()) {
    if (FindInitializer(graph, input.name()) == nullptr) inputs.push_back(&input);
  }
  if (inputs.size() != 1 || graph.output_size() != 1) {
    return BadInput("it has ", Count(static_cast<int64_t>(inputs.size()), "input"), " and ",
                    Count(graph.output_size(), "output"),
                    ". Export it with its weights, one input and one output of class scores.");
  }
  if (inputs[0]->type().tensor_type().elem_type() != onnx::TensorProto::FLOAT) {
    return BadInput("its input is not float32. Export it with a float32 example.");
  }
  input_name_ = inputs[0]->name();
  declared_input_ = DeclaredShape(*inputs[0]);
  if (declared_input_.size() < 2) {
    return BadInput("its input has the shape ", FormatShape(declared_input_),
                    ". Export it with an example whose first dimension is the batch.");
  }
  return CollectParameters();
}

absl::Status Model::CollectParameters() {
  std::set<std::string> seen;
  for (const onnx::NodeProto& node : proto_->graph().node()) {
    for (const std::string& name : node.input()) {
      const onnx::TensorProto* tensor = FindInitializer(proto_->graph(), name);
      if (tensor == nullptr || IsInteger(*tensor) || !seen.insert(name).second) continue;
      DDP_ASSIGN_OR_RETURN(const std::vector<float> values, ReadFloats(*tensor));
      parameters_.push_back({name, ShapeOf(*tensor), std::ssize(weights_)});
      weights_.insert(weights_.end(), values.begin(), values.end());
      weights_.resize(RoundUp(std::ssize(weights_), kAlignment));
    }
  }
  if (parameters_.empty()) return BadInput("it has no weights to train.");
  return absl::OkStatus();
}

int64_t Model::parameter_count() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) count += Volume(parameter.shape);
  return count;
}

absl::StatusOr<Shape> Model::InputShapeFor(const Shape& stored) const {
  const Shape declared(declared_input_.begin() + 1, declared_input_.end());
  Shape shape = declared;
  if (shape.size() == 1 && shape[0] < 0) shape[0] = Volume(stored);
  // Open sizes come from the data, counted from the last dimension.
  for (size_t back = 1; back <= shape.size(); ++back) {
    int64_t& size = shape[shape.size() - back];
    if (size < 0) size = back <= stored.size() ? stored[stored.size() - back] : 1;
  }
  const bool flattens = shape.size() == 1 || stored.size() == 1;
  if (flattens ? Volume(shape) == Volume(stored) : WithoutOnes(shape) == WithoutOnes(stored)) {
    return shape;
  }
  return BadInput("its samples have the shape ", FormatShape(stored), ", but the model ", path_,
                  " takes ", FormatShape(declared),
                  ". Export the model with an example of the data's shape.");
}

absl::StatusOr<Graph> Model::Forward(int64_t samples, const Shape& input_shape) const {
  Importer importer(samples, declared_input_[0]);
  return Within("model: " + path_,
                importer.Run(proto_->graph(), input_name_, input_shape, parameters_));
}

absl::StatusOr<std::string> Model::Serialize(std::span<const float> weights) const {
  onnx::ModelProto trained = *proto_;
  for (onnx::TensorProto& tensor : *trained.mutable_graph()->mutable_initializer()) {
    for (const Parameter& parameter : parameters_) {
      if (parameter.name != tensor.name()) continue;
      const std::span<const float> values = parameter.In(weights);
      tensor.clear_float_data();
      tensor.set_raw_data(values.data(), values.size_bytes());
    }
  }
  std::string bytes;
  if (!trained.SerializeToString(&bytes)) return BadInput("the model exceeds ONNX's 2 GB.");
  return bytes;
}

void Model::AddTo(Digest& digest) const {
  digest.Add(file_digest_).Add(WeightsDigest(parameters_, weights_));
}

std::string WeightsDigest(const std::vector<Parameter>& parameters,
                          std::span<const float> weights) {
  std::map<std::string, const Parameter*> by_name;
  for (const Parameter& parameter : parameters) by_name[parameter.name] = &parameter;
  Digest digest;
  for (const auto& [name, parameter] : by_name) {
    digest.Add(name).Add(FormatShape(parameter->shape)).Add(std::as_bytes(parameter->In(weights)));
  }
  return digest.Hex();
}

}  // namespace ddp
