#include "worker/engine/onnx/model.h"

#include <filesystem>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/onnx/rebatch.h"
#include "worker/engine/onnx/rewrite.h"
#include "worker/engine/onnx/roles.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

// Protobuf cannot hold more, and model.onnx is written as one message.
constexpr int64_t kLargestModel = 2'000'000'000;
constexpr int kMaxNodes = 20'000;
constexpr int64_t kOldestOpset = 7;

// One forward pass of a model into a graph.
class Pass {
 public:
  Pass(const Model& model, const onnx::ModelProto& proto, bool training, Graph& graph)
      : model_(model), proto_(proto), training_(training), graph_(graph) {
    for (const Parameter& parameter : model.parameters()) {
      const ValueId id =
          graph.AddValue({Volume(parameter.shape), Storage::kWeights, parameter.offset});
      weights_.emplace_back(graph, id, parameter.layout());
    }
  }

  Tensors Run(const Tensors& inputs) {
    const int64_t exported = model_.inputs()[0].shape[0];
    if (exported < 0 || exported == graph_.samples) return Import(inputs, nullptr);
    Rebatcher rebatcher(exported);
    const absl::Status probed = Catching([&] { Probe(inputs, rebatcher); });
    if (probed.ok()) {
      rebatcher.EndProbe(graph_.samples);
      return Import(inputs, &rebatcher);
    }
    const bool separable = !(training_ && model_.has_batch_norm());
    Tensors outputs = InChunks(inputs, exported);
    Require(separable && !outputs.empty(), "its batch size of ", exported, " is baked in, and ",
            probed.message(), " Export it with a dynamic batch size, as ddpctl.export does.");
    return outputs;
  }

 private:
  Tensors Import(const Tensors& inputs, Rebatcher* rebatcher) {
    Importer importer(graph_, OpsetOf(proto_));
    for (size_t i = 0; i < weights_.size(); ++i) {
      const Parameter& parameter = model_.parameters()[i];
      importer.Define(parameter.name, weights_[i]);
      if (training_ && parameter.statistic && !parameter.frozen) importer.Track(parameter.name);
    }
    for (size_t i = 0; i < inputs.size(); ++i) importer.Define(model_.inputs()[i].name, inputs[i]);
    return importer.Run(proto_.graph(), rebatcher);
  }

  void Probe(const Tensors& inputs, Rebatcher& rebatcher) const {
    Graph probe = {.samples = Rebatcher::kProbeSamples};
    Tensors stand_ins;
    for (const Tensor& input : inputs)
      stand_ins.push_back(
          Load(probe, 0, {input.shape().begin() + 1, input.shape().end()}, input.type));
    for (const Tensor& output :
         Pass(model_, proto_, training_, probe).Import(stand_ins, &rebatcher)) {
      Require(output.size() == 1 || output.shape()[0] == probe.samples,
              "its output does not begin with the batch.");
    }
  }

  // Slower, but right for any graph whose samples do not meet: it runs as exported, on a few
  // samples at a time. The last sample fills up the last chunk. Empty if an output has no batch.
  Tensors InChunks(const Tensors& inputs, int64_t chunk) {
    Require(
        graph_.samples / chunk * proto_.graph().node_size() <= 20 * kMaxNodes && chunk < 1 << 16,
        "its baked-in batch size of ", chunk, " is too far from micro_batch.");
    std::vector<Tensors> parts(model_.output_names().size());
    for (int64_t first = 0; first < graph_.samples; first += chunk) {
      Shape rows = Sequence(chunk);
      for (int64_t& row : rows) row = std::min(first + row, graph_.samples - 1);
      Tensors some;
      for (const Tensor& input : inputs) {
        some.push_back(Gather(input, 0, Tensor::List(rows)));
        some.back().field = input.field;
      }
      const Tensors outputs = Import(some, nullptr);
      for (size_t i = 0; i < outputs.size(); ++i) {
        if (outputs[i].rank() == 0 || outputs[i].shape()[0] != chunk) return {};
        parts[i].push_back(Slice(outputs[i], 0, 0, std::min(chunk, graph_.samples - first)));
      }
    }
    Tensors outputs;
    for (const Tensors& part : parts) outputs.push_back(Concat(part, 0));
    return outputs;
  }

  const Model& model_;
  const onnx::ModelProto& proto_;
  bool training_;
  Graph& graph_;
  Tensors weights_;
};

std::map<std::string, onnx::TensorProto*> InitializersOf(onnx::ModelProto& model) {
  std::map<std::string, onnx::TensorProto*> by_name;
  for (auto& tensor : *model.mutable_graph()->mutable_initializer())
    by_name[tensor.name()] = &tensor;
  return by_name;
}

}  // namespace

absl::StatusOr<Model> Model::Load(const std::string& path, const std::vector<std::string>& freeze) {
  Model model;
  model.path_ = path;
  model.training_ = std::make_shared<onnx::ModelProto>();
  {
    DDP_ASSIGN_OR_RETURN(const std::string bytes, Within("model", ReadFile(path, kLargestModel)));
    if (!model.training_->ParseFromString(bytes) || model.training_->graph().node().empty()) {
      return BadInput("model: ", path, " is not an ONNX file, or it is truncated. ",
                      "Write one with ddpctl.export; torch.save's files are another format.");
    }
  }
  DDP_RETURN_IF_ERROR(Within("model: " + path, model.Read(freeze)));
  return model;
}

std::vector<std::string> Model::DataFilesOf(const std::string& path) {
  onnx::ModelProto model;
  model.ParseFromString(ReadFile(path, kLargestModel).value_or(""));
  return ExternalFiles(model.graph(), std::filesystem::path(path).parent_path());
}

absl::Status Model::Read(const std::vector<std::string>& freeze) {
  onnx::GraphProto& graph = *training_->mutable_graph();
  if (graph.node_size() > kMaxNodes) {
    return BadInput("it has ", Count(graph.node_size(), "node"), "; the limit is ",
                    WithCommas(kMaxNodes), ".");
  }
  if (opset() < kOldestOpset)
    return BadInput("its opset is ", opset(), ". Export it with 13 or later.");
  RemoveUnusedNodes(graph);
  unsupported_ = UnsupportedOperators(graph);
  DDP_RETURN_IF_ERROR(
      InlineExternalData(graph, std::filesystem::path(path_).parent_path(), kLargestModel));
  SeparateMergedInitializers(graph);
  DDP_RETURN_IF_ERROR(Catching([&] {
    ReadInputs();
    PlaceParameters(freeze);
  }));
  inference_ = std::make_shared<onnx::ModelProto>(*training_);
  SwitchToInference(*inference_->mutable_graph());
  // The older exporter's flag would make even a frozen BatchNorm use the micro-batch's statistics.
  for (onnx::NodeProto& node : *graph.mutable_node()) SwitchBatchNormToInference(graph, node);
  return absl::OkStatus();
}

void Model::ReadInputs() {
  const onnx::GraphProto& graph = training_->graph();
  for (const onnx::ValueInfoProto& input : graph.input()) {
    if (FindInitializer(graph, input.name()) != nullptr) continue;
    const auto& type = input.type().tensor_type();
    Shape shape;
    for (const auto& size : type.shape().dim())
      shape.push_back(size.dim_value() > 0 ? size.dim_value() : -1);
    const std::string what = "its input " + Quoted(input.name());
    Require(!shape.empty() && std::ssize(shape) <= kMaxAxes, what, " has the shape ",
            FormatShape(shape), ". Export it with examples whose first dimension is the batch.");
    inputs_.push_back({input.name(), shape, ElementOf(type.elem_type(), what)});
  }
  for (const auto& output : graph.output()) output_names_.push_back(output.name());
  Require(!inputs_.empty() && !output_names_.empty(), "it needs an input and an output.");
}

void Model::PlaceParameters(const std::vector<std::string>& freeze) {
  const auto initializers = InitializersOf(*training_);
  for (const auto& [name, tensor] : initializers) {
    ElementOf(tensor->data_type(), "the tensor " + Quoted(name));
    Require(tensor->data_type() != onnx::TensorProto::DOUBLE || tensor->dims().empty(),
            "the tensor ", Quoted(name), " is not float32. Export the model after model.float().");
  }
  Roles roles = FindRoles(*training_);
  parameters_ = std::move(roles.parameters);
  for (const std::string& warning : roles.warnings)
    warnings_.push_back(absl::StrCat("model: ", path_, ": ", warning));
  Require(!parameters_.empty(), "it has no weights to train. Export it with its weights.");
  for (const std::string& pattern : freeze) {
    bool any = false;
    for (Parameter& parameter : parameters_) {
      if (parameter.Matches(pattern)) any = parameter.frozen = true;
    }
    Require(any, "freeze has the pattern ", Quoted(pattern),
            ", which fits none of its parameters. ddpctl inspect lists their names.");
  }
  int64_t end = 0;
  for (const bool frozen : {false, true}) {
    trained_size_ = end;
    for (Parameter& parameter : parameters_) {
      const onnx::TensorProto& tensor = *initializers.at(parameter.name);
      // The shape alone may claim anything; ReadWeights will compare it with the data.
      const int64_t size = std::min<int64_t>(Volume(parameter.shape),
                                             tensor.raw_data().size() + tensor.float_data_size());
      if (parameter.frozen == frozen)
        parameter.offset = std::exchange(end, RoundUp(end + size, kAlignment));
    }
  }
  weights_.resize(end);
  for (const Parameter& parameter : parameters_) {
    onnx::TensorProto& tensor = *initializers.at(parameter.name);
    Require(std::ssize(parameter.shape) <= kMaxAxes, Quoted(parameter.name), " has too many axes.");
    parameter.Write(ReadWeights(tensor), weights_);
    delete tensor.release_raw_data();
    tensor.clear_float_data();
  }
}

int64_t Model::opset() const { return OpsetOf(*training_); }

absl::Status Model::CheckSupported() const {
  if (unsupported_.empty()) return absl::OkStatus();
  return BadInput("model: ", path_, ": unsupported operators: ", absl::StrJoin(unsupported_, ", "),
                  ". Build it from those in docs/operators.md.");
}

bool Model::has_batch_norm() const {
  return std::any_of(parameters_.begin(), parameters_.end(),
                     [](const Parameter& each) { return each.statistic && !each.frozen; });
}

int64_t Model::CountParameters(bool frozen) const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters_) {
    if (!parameter.statistic && parameter.frozen == frozen) count += Volume(parameter.shape);
  }
  return count;
}

std::vector<Tensor> Model::Forward(Graph& graph, const std::vector<Tensor>& inputs,
                                   bool training) const {
  return Inside("model: " + path_, [&] {
    return Pass(*this, training ? *training_ : *inference_, training, graph).Run(inputs);
  });
}

absl::StatusOr<std::string> Model::Serialize(std::span<const float> weights) const {
  onnx::ModelProto trained = *inference_;
  const auto initializers = InitializersOf(trained);
  for (const Parameter& parameter : parameters_) {
    const std::vector<float> values = parameter.Read(weights);
    initializers.at(parameter.name)->set_raw_data(values.data(), values.size() * sizeof(float));
  }
  std::string bytes;
  if (!trained.SerializeToString(&bytes)) return BadInput("the model exceeds ONNX's 2 GB.");
  return bytes;
}

// Not protobuf's bytes, which are no stable input, nor the notes in which exporters keep paths.
std::string Model::GraphDigest() const {
  Digest digest;
  const auto add_tensor = [&](const onnx::TensorProto& tensor) {
    digest.Add(tensor.name()).Add(FormatShape(ShapeOf(tensor))).Add(tensor.raw_data());
    digest.Add(absl::StrJoin(tensor.int64_data(), " "))
        .Add(absl::StrJoin(tensor.int32_data(), " "));
    digest.Add(std::as_bytes(std::span(tensor.float_data().data(), tensor.float_data().size())));
  };
  for (const onnx::NodeProto& node : training_->graph().node()) {
    digest.Add(node.op_type())
        .Add(absl::StrJoin(node.input(), "\n"))
        .Add(absl::StrJoin(node.output(), "\n"));
    for (const onnx::AttributeProto& attribute : node.attribute()) {
      digest.Add(absl::StrCat(attribute.name(), " ", attribute.i(), " ",
                              std::bit_cast<uint32_t>(attribute.f()), " ", attribute.s(), " ",
                              absl::StrJoin(attribute.ints(), " "), " ",
                              absl::StrJoin(attribute.floats(), " ")));
      add_tensor(attribute.t());
    }
  }
  for (const onnx::TensorProto& tensor : training_->graph().initializer()) add_tensor(tensor);
  return digest.Hex();
}

}  // namespace ddp::engine
