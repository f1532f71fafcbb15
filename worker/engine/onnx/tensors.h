#pragma once

#include <filesystem>
#include <vector>

#include <onnx/onnx_pb.h>

#include "worker/engine/graph/tensor.h"

namespace ddp::engine {

// Null if there is none of that name.
const onnx::TensorProto* FindInitializer(const onnx::GraphProto& graph, const std::string& name);

Shape ShapeOf(const onnx::TensorProto& tensor);

// Such as "F32". Empty unless the tensor has raw data of the size that its type and shape call for.
std::optional<std::string> SafetensorsTypeOf(const onnx::TensorProto& tensor);

// These three throw InputError. `what` names the tensor whose ONNX data type is given.
Element ElementOf(int64_t data_type, absl::string_view what);
std::vector<float> ReadWeights(const onnx::TensorProto& tensor);
Tensor ReadConstant(const onnx::TensorProto& tensor);

// Moves the data that initializers keep in files under `folder` into the graph.
absl::Status InlineExternalData(onnx::GraphProto& graph, const std::filesystem::path& folder,
                                int64_t byte_limit);

// Only those inside `folder`, so that a model from elsewhere cannot have other files uploaded.
std::vector<std::string> ExternalFiles(const onnx::GraphProto& graph,
                                       const std::filesystem::path& folder);

}  // namespace ddp::engine
