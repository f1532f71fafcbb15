#pragma once

#include <map>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

#include "common/shape.h"
#include "common/status.h"
#include "worker/graph/graph.h"
#include "worker/graph/model.h"

namespace ddp {

// What an ONNX name stands for while a graph is imported.
struct Tensor {
  enum Kind {
    kActivation,  // Computed from the samples, which are its first dimension.
    kWeight,
    kIntegers,  // Known now: shape arithmetic is done during the import.
  };

  Kind kind = kIntegers;
  Shape shape;
  ValueId value = kNoValue;
  std::vector<int64_t> integers;
};

// Turns an ONNX graph into a Graph for one micro-batch size. Operators' rules see it with one
// node current, and return that node's output.
class Importer {
 public:
  // `exported_batch` is the batch size that is baked into the file, or -1.
  Importer(int64_t samples, int64_t exported_batch);

  absl::StatusOr<Graph> Run(const onnx::GraphProto& source, const std::string& input_name,
                            const Shape& input_shape, const std::vector<Parameter>& parameters);

  int64_t samples() const { return graph_.samples; }
  int64_t exported_batch() const { return exported_batch_; }

  const onnx::NodeProto& node() const { return *node_; }
  bool HasInput(int index) const;
  absl::StatusOr<Tensor> Input(int index) const;
  absl::StatusOr<Tensor> Input(int index, Tensor::Kind kind) const;

  // Null if the node lacks it.
  const onnx::AttributeProto* Attribute(absl::string_view name) const;
  int64_t Int(absl::string_view name, int64_t fallback) const;
  float Float(absl::string_view name, float fallback) const;
  std::vector<int64_t> Ints(absl::string_view name, const std::vector<int64_t>& fallback) const;

  // Appends `node` with `outputs` new values of `shape`, and returns the first.
  absl::StatusOr<Tensor> Emit(Node node, const Shape& shape, int outputs = 1);

 private:
  absl::Status ImportNode(const onnx::NodeProto& source);

  Graph graph_;
  int64_t exported_batch_;
  std::map<std::string, Tensor> tensors_;
  const onnx::NodeProto* node_ = nullptr;
};

using ImportRule = absl::StatusOr<Tensor> (*)(Importer&);
using ImportRules = std::map<std::string, ImportRule>;

ImportRules LayerRules();
ImportRules ShapeRules();

// Names every operator of `graph` that has no rule.
absl::Status CheckOperators(const onnx::GraphProto& graph);

}  // namespace ddp
