#pragma once

#include <map>
#include <string>

#include "common/base/status.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

// Where a key was given.
struct Origin {
  std::string place;  // "job.yaml:9", or "--set optimizer.lr=0.1".
  bool in_file = true;
};

// By dotted key, such as "optimizer.lr".
using Origins = std::map<std::string, Origin>;

// Reads YAML or JSON into `spec`, with the message as the only schema.
absl::Status ReadJobYaml(const std::string& text, const std::string& file, v1::JobSpec& spec,
                         Origins& origins);

// Applies "dotted.key=value". The value is YAML, or plain text where the key takes text.
absl::Status ApplyOverride(const std::string& assignment, v1::JobSpec& spec, Origins& origins);

}  // namespace ddp
