#pragma once

#include <filesystem>
#include <vector>

#include <onnx/onnx_pb.h>

#include "common/shape.h"
#include "common/status.h"

namespace ddp {

// Null if there is none of that name.
const onnx::TensorProto* FindInitializer(const onnx::GraphProto& graph, const std::string& name);

Shape ShapeOf(const onnx::TensorProto& tensor);

bool IsInteger(const onnx::TensorProto& tensor);

absl::StatusOr<std::vector<float>> ReadFloats(const onnx::TensorProto& tensor);
absl::StatusOr<std::vector<int64_t>> ReadIntegers(const onnx::TensorProto& tensor);

// Moves the data that initializers keep in files under `folder` into the graph.
absl::Status InlineExternalData(onnx::GraphProto& graph, const std::filesystem::path& folder,
                                int64_t byte_limit);

}  // namespace ddp
