#include "worker/engine/onnx/model.h"

#include <filesystem>

#include <absl/strings/strip.h>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "worker/engine/graph/memory_plan.h"
#include "worker/engine/onnx/forward_pass.h"
#include "worker/engine/onnx/importer.h"
#include "worker/engine/onnx/rewrite.h"
#include "worker/engine/onnx/roles.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

constexpr int kMaxNodes = 20'000;
constexpr int64_t kOldestOpset = 7;
constexpr char kResultKey[] = "ddpctl.result";

std::map<std::string, onnx::TensorProto*> InitializersOf(onnx::ModelProto& model) {
  std::map<std::string, onnx::TensorProto*> by_name;
  for (auto& tensor : *model.mutable_graph()->mutable_initializer())
    by_name[tensor.name()] = &tensor;
  return by_name;
}

// Not protobuf's bytes, which are no stable input, nor the notes in which exporters keep paths.
std::string DigestOf(const onnx::GraphProto& graph) {
  Digest digest;
  const auto add_tensor = [&](const onnx::TensorProto& tensor) {
    digest.Add(tensor.name()).Add(FormatShape(ShapeOf(tensor))).Add(tensor.raw_data());
    digest.Add(absl::StrJoin(tensor.int64_data(), " "))
        .Add(absl::StrJoin(tensor.int32_data(), " "));
    digest.Add(std::as_bytes(std::span(tensor.float_data().data(), tensor.float_data().size())));
  };
  for (const onnx::NodeProto& node : graph.node()) {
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
  for (const onnx::TensorProto& tensor : graph.initializer()) add_tensor(tensor);
  return digest.Hex();
}

}  // namespace

absl::StatusOr<Model> Model::Load(const std::string& path, const std::vector<std::string>& freeze) {
  Model model;
  model.path_ = path;
  model.training_ = std::make_shared<onnx::ModelProto>();
  {
    DDP_ASSIGN_OR_RETURN(const std::string bytes, Within("model", ReadFile(path, kLargestFile)));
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
  model.ParseFromString(ReadFile(path, kLargestFile).value_or(""));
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
  DDP_RETURN_IF_ERROR(
      InlineExternalData(graph, std::filesystem::path(path_).parent_path(), kLargestFile));
  DDP_RETURN_IF_ERROR(Catching([&] {
    const Record record = ReadRecord(*training_);
    SeparateMergedInitializers(graph, record);
    ReadInputs();
    PlaceParameters(record, freeze);
    // The older exporter's flag would make even a frozen BatchNorm use the micro-batch's
    // statistics.
    for (onnx::NodeProto& node : *graph.mutable_node()) SwitchBatchNormToInference(graph, node);
    graph_digest_ = DigestOf(graph);  // Checkpoints hold it, so new rewrites come after it.
    ReconnectStatistics(graph);
    ListBuffers(record);
  }));
  inference_ = std::make_shared<onnx::ModelProto>(*training_);
  SwitchToInference(*inference_);
  unsupported_ = UnsupportedOperators(graph);
  unsupported_.merge(UnsupportedOperators(inference_->graph()));
  if (output_names(true).empty() || output_names(false).empty() || inputs_.empty())
    return BadInput("it needs an input and an output.");
  if (std::ranges::count(training_->metadata_props(), kResultKey,
                         &onnx::StringStringEntryProto::key) > 0) {
    warnings_.push_back(absl::StrCat(
        "model: ", path_,
        " is a job's result, which lacks dropout and all else that only training has. ",
        "Give the exported file as model, and the result's model.safetensors as init."));
  }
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
}

std::vector<std::string> Model::output_names(bool training) const {
  std::vector<std::string> names;
  for (const auto& output : (training ? training_ : inference_)->graph().output())
    names.push_back(output.name());
  return names;
}

std::set<std::string> Model::ReachedFrom(const std::string& output) const {
  return ReachedByGradient(training_->graph(), output);
}

void Model::ListBuffers(const Record& record) {
  const auto initializers = InitializersOf(*training_);
  Record::Tensors tensors = record.buffers;
  if (record.version >= 2) tensors.insert(record.parameters.begin(), record.parameters.end());
  for (const Parameter& parameter : parameters_) tensors.erase(parameter.name);
  for (const auto& [name, aliases] : tensors) {
    if (!initializers.contains(name) || record.unsaved.contains(name)) continue;
    const onnx::TensorProto& tensor = *initializers.at(name);
    std::optional<std::string> dtype = SafetensorsTypeOf(tensor);
    if (!dtype) continue;
    Buffer& buffer =
        buffers_.emplace_back(Buffer{{name}, ShapeOf(tensor), *dtype, tensor.raw_data()});
    buffer.names.insert(buffer.names.end(), aliases.begin(), aliases.end());
    if (buffer.dtype == "I64" && buffer.shape.empty()) buffer.per_step = CallsCountedBy(name);
  }
}

int64_t Model::CallsCountedBy(absl::string_view buffer) const {
  if (!absl::ConsumeSuffix(&buffer, "num_batches_tracked")) return 0;
  const std::string mean = absl::StrCat(buffer, "running_mean");
  const auto tracked = std::ranges::find_if(parameters_, [&](const Parameter& each) {
    return each.statistic && !each.frozen && std::ranges::count(each.Names(), mean) > 0;
  });
  if (tracked == parameters_.end()) return 0;
  return std::ranges::count_if(training_->graph().node(), [&](const onnx::NodeProto& node) {
    return node.op_type() == "BatchNormalization" && node.input_size() > 3 &&
           node.input(3) == tracked->name;
  });
}

void Model::SetBuffer(size_t index, std::string bytes) {
  Buffer& buffer = buffers_[index];
  buffer.bytes = std::move(bytes);
  graph_digest_ = Digest().Add(graph_digest_).Add(buffer.names[0]).Add(buffer.bytes).Hex();
  for (const auto& proto : {training_, inference_})
    InitializersOf(*proto).at(buffer.names[0])->set_raw_data(buffer.bytes);
}

void Model::PlaceParameters(const Record& record, const std::vector<std::string>& freeze) {
  const auto initializers = InitializersOf(*training_);
  for (const auto& [name, tensor] : initializers) {
    // These are only carried along, or are tables that the import converts.
    if (record.version >= 2 && (!record.parameters.contains(name) || record.frozen.contains(name)))
      continue;
    ElementOf(tensor->data_type(), "the tensor " + Quoted(name));
    Require(tensor->data_type() != onnx::TensorProto::DOUBLE || tensor->dims().empty(),
            "the tensor ", Quoted(name), " is not float32. Export the model after model.float().");
  }
  Roles roles = FindRoles(*training_, record);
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
  std::vector<std::string> names;
  std::vector<std::string> nodes;
  for (const auto& [name, node] : unsupported_)
    names.push_back(name), nodes.push_back(Quoted(node));
  return BadInput("model: ", path_, ": unsupported operators: ", absl::StrJoin(names, ", "),
                  ". They first stand in ", absl::StrJoin(nodes, ", "),
                  ". Build it from those in docs/operators.md, or train it with ddpctl run.");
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
    return AppendForwardPass(*this, training ? *training_ : *inference_, training, inputs, graph);
  });
}

absl::StatusOr<std::string> Model::Serialize(std::span<const float> weights) const {
  onnx::ModelProto trained = *inference_;
  const auto initializers = InitializersOf(trained);
  for (const Parameter& parameter : parameters_) {
    const std::vector<float> values = parameter.Read(weights);
    initializers.at(parameter.name)->set_raw_data(values.data(), values.size() * sizeof(float));
  }
  RemoveUnusedInitializers(*trained.mutable_graph());
  if (!training_->functions().empty()) trained.add_metadata_props()->set_key(kResultKey);
  std::string bytes;
  if (!trained.SerializeToString(&bytes)) return BadInput("the model exceeds ONNX's 2 GB.");
  return bytes;
}

}  // namespace ddp::engine
