#pragma once

#include "common/base/status.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

// The job's workdir without its output, Git's and Python's own folders, and what a .gitignore or a
// .ddpignore names. `warnings` gets what else was left out.
absl::StatusOr<v1::ShippedFolder> PackFolder(const v1::JobSpec& spec,
                                             std::vector<std::string>& warnings);

}  // namespace ddp
