#pragma once

#include <map>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

#include "worker/engine/graph/parameter.h"
#include "worker/engine/onnx/record.h"

namespace ddp::engine {

// ONNX keeps weights, buffers and constants alike as initializers. This tells them apart.
struct Roles {
  // The weights and running statistics, in the order of their first use, without offsets.
  std::vector<Parameter> parameters;
  // What suggests that the file lost something that training needs.
  std::vector<std::string> warnings;
};

Roles FindRoles(const onnx::ModelProto& model, const Record& record);

// The tensors for which PyTorch would compute a gradient of this output, even one of zeros.
std::set<std::string> ReachedByGradient(const onnx::GraphProto& graph, const std::string& output);

}  // namespace ddp::engine
