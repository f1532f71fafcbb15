#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "worker/engine/graph/parameter.h"
#include "worker/engine/graph/tensor.h"

namespace onnx {
class ModelProto;
}

namespace ddp::engine {

struct ModelInput {
  std::string name;
  Shape shape;  // With the batch first; -1 where a size is not fixed.
  Element type = Element::kFloat;
};

// An ONNX file and its weights. Errors name the file.
class Model {
 public:
  // Checks everything that does not depend on the data's shape, except `unsupported`.
  static absl::StatusOr<Model> Load(const std::string& path,
                                    const std::vector<std::string>& freeze);

  // The files beside it that hold its weights. None if it cannot be read.
  static std::vector<std::string> DataFilesOf(const std::string& path);

  const std::string& path() const { return path_; }
  int64_t opset() const;
  const std::vector<ModelInput>& inputs() const { return inputs_; }
  const std::vector<std::string>& output_names() const { return output_names_; }
  const std::vector<std::string>& warnings() const { return warnings_; }
  const std::vector<std::string>& unsupported() const { return unsupported_; }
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

  // Appends the forward pass, and returns its outputs. Throws InputError.
  std::vector<Tensor> Forward(Graph& graph, const std::vector<Tensor>& inputs, bool training) const;

  // A self-contained ONNX file for inference, with these weights.
  absl::StatusOr<std::string> Serialize(std::span<const float> weights) const;
  // Of the graph and its constants, without the weights.
  std::string GraphDigest() const;

 private:
  absl::Status Read(const std::vector<std::string>& freeze);
  void ReadInputs();
  void PlaceParameters(const std::vector<std::string>& freeze);

  std::string path_;
  // Neither holds the parameters' values.
  std::shared_ptr<onnx::ModelProto> training_;
  std::shared_ptr<onnx::ModelProto> inference_;
  std::vector<ModelInput> inputs_;
  std::vector<std::string> output_names_;
  std::vector<std::string> warnings_;
  std::vector<std::string> unsupported_;
  std::vector<Parameter> parameters_;
  std::vector<float> weights_;
  int64_t trained_size_ = 0;
};

}  // namespace ddp::engine
