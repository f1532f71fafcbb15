#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "worker/engine/graph/parameter.h"
#include "worker/engine/graph/tensor.h"

namespace onnx {
class ModelProto;
}

namespace ddp::engine {

struct Record;

struct ModelInput {
  std::string name;
  Shape shape;  // With the batch first; -1 where a size is not fixed.
  Element type = Element::kFloat;
};

// An ONNX file and its weights. Errors name the file.
class Model {
 public:
  // Protobuf cannot hold more, and model.onnx is written as one message.
  static constexpr int64_t kLargestFile = 2'000'000'000;

  // Checks everything that does not depend on the data's shape, except `unsupported`.
  static absl::StatusOr<Model> Load(const std::string& path,
                                    const std::vector<std::string>& freeze);

  // The files beside it that hold its weights. None if it cannot be read.
  static std::vector<std::string> DataFilesOf(const std::string& path);

  const std::string& path() const { return path_; }
  int64_t opset() const;
  const std::vector<ModelInput>& inputs() const { return inputs_; }
  std::vector<std::string> output_names(bool training) const;
  const std::vector<std::string>& warnings() const { return warnings_; }
  // Operators, each with the name of its first node.
  const std::map<std::string, std::string>& unsupported() const { return unsupported_; }
  absl::Status CheckSupported() const;
  bool has_batch_norm() const;

  // In the order of their first use.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  // Without the running statistics.
  int64_t CountParameters(bool frozen) const;
  // Those that change come first, and end at trained_size(). Each is aligned, with zeros between.
  std::vector<float>& weights() { return weights_; }
  const std::vector<float>& weights() const { return weights_; }
  int64_t trained_size() const { return trained_size_; }

  // The names of the parameters to which this output gives a gradient, among others.
  std::set<std::string> ReachedFrom(const std::string& output) const;

  const std::vector<Buffer>& buffers() const { return buffers_; }
  void SetBuffer(size_t index, std::string bytes);

  // Appends the forward pass, and returns its outputs. Throws InputError.
  std::vector<Tensor> Forward(Graph& graph, const std::vector<Tensor>& inputs, bool training) const;

  // A self-contained ONNX file for inference, with these weights.
  absl::StatusOr<std::string> Serialize(std::span<const float> weights) const;
  // Of the graph and its constants, without the weights.
  const std::string& GraphDigest() const { return graph_digest_; }

 private:
  absl::Status Read(const std::vector<std::string>& freeze);
  void ReadInputs();
  void PlaceParameters(const Record& record, const std::vector<std::string>& freeze);
  void ListBuffers(const Record& record);
  int64_t CallsCountedBy(absl::string_view buffer) const;

  std::string path_;
  std::string graph_digest_;
  // Neither holds the parameters' values.
  std::shared_ptr<onnx::ModelProto> training_;
  std::shared_ptr<onnx::ModelProto> inference_;
  std::vector<ModelInput> inputs_;
  std::vector<std::string> warnings_;
  std::map<std::string, std::string> unsupported_;
  std::vector<Parameter> parameters_;
  std::vector<Buffer> buffers_;
  std::vector<float> weights_;
  int64_t trained_size_ = 0;
};

}  // namespace ddp::engine
