#pragma once

#include <map>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

#include "worker/engine/graph/parameter.h"

namespace ddp::engine {

// ONNX keeps weights, buffers and constants alike as initializers. This tells them apart.
struct Roles {
  // The weights and running statistics, in the order of their first use, without offsets.
  std::vector<Parameter> parameters;
  // What suggests that the file lost something that training needs.
  std::vector<std::string> warnings;
};

Roles FindRoles(const onnx::ModelProto& model);

}  // namespace ddp::engine
