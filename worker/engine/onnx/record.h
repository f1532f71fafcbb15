#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <onnx/onnx_pb.h>

namespace ddp::engine {

// The domain of the operator and the function that ddpctl.export adds to ONNX's own.
inline constexpr char kOwnDomain[] = "ddpctl";

// What the exporter recorded of the module's state_dict. Each tensor comes with its other names.
struct Record {
  using Tensors = std::map<std::string, std::vector<std::string>>;

  bool exists = false;
  int version = 0;  // Of ddpctl.export's record, if the file comes from there.
  Tensors parameters;
  std::set<std::string> frozen;  // From version 2, also those that no gradient reaches.
  Tensors buffers;
  std::set<std::string> unsaved;  // Buffers that state_dict leaves out.
};

inline bool IsStatistic(const std::string& name) {
  return name.ends_with("running_mean") || name.ends_with("running_var");
}

// Throws InputError for a version that is still to come.
Record ReadRecord(const onnx::ModelProto& model);

}  // namespace ddp::engine
