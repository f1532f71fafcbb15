#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

// Reads a job file, applies `overrides` ("optimizer.lr=0.1"), makes paths absolute and checks
// the result. An error names the file and line, or the override.
absl::StatusOr<v1::JobSpec> LoadJobFile(const std::string& path,
                                        const std::vector<std::string>& overrides);

// The same for a job that has no file. Its paths start from the current folder.
absl::StatusOr<v1::JobSpec> CompleteTypedJob(const v1::JobSpec& spec,
                                             const std::vector<std::string>& overrides);

}  // namespace ddp
