#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/digest.h"
#include "common/shape.h"
#include "common/status.h"
#include "worker/graph/graph.h"

namespace onnx {
class ModelProto;
}

namespace ddp {

// A trained tensor, and its place in the flat weight vector.
struct Parameter {
  std::string name;
  Shape shape;
  int64_t offset = 0;

  std::span<const float> In(std::span<const float> weights) const {
    return weights.subspan(offset, Volume(shape));
  }
};

// An ONNX classifier: one input, one output of class scores. Errors name its file.
class Model {
 public:
  // Checks everything that does not depend on the data's shape.
  static absl::StatusOr<Model> Load(const std::string& path);

  // In the order of their first use.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  int64_t parameter_count() const;

  // Each parameter is aligned, so this is a little longer than parameter_count().
  const std::vector<float>& initial_weights() const { return weights_; }

  // The shape in which the model takes a stored sample: [1, 28, 28] or [784] for [28, 28].
  absl::StatusOr<Shape> InputShapeFor(const Shape& stored) const;

  // The forward pass on `samples` samples of the shape that InputShapeFor gave.
  absl::StatusOr<Graph> Forward(int64_t samples, const Shape& input_shape) const;

  // A self-contained ONNX file with these weights.
  absl::StatusOr<std::string> Serialize(std::span<const float> weights) const;

  void AddTo(Digest& digest) const;

 private:
  absl::Status Read();
  absl::Status CollectParameters();

  std::string path_;
  std::string file_digest_;
  std::shared_ptr<onnx::ModelProto> proto_;
  std::string input_name_;
  Shape declared_input_;  // With the batch first; -1 where a size is not fixed.
  std::vector<Parameter> parameters_;
  std::vector<float> weights_;
};

// Hashes names, shapes and values, in the order of the names.
std::string WeightsDigest(const std::vector<Parameter>& parameters, std::span<const float> weights);

}  // namespace ddp
