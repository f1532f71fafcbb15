#pragma once

#include "common/base/range.h"
#include "common/os/subprocess.h"
#include "ddp/v1/trainer.pb.h"

namespace ddp {

// What the daemon says of its device.
struct WorkerDevice {
  int threads = 1;
  std::string gpu;  // A UUID, or empty.
};

// The launcher's own variables, torchrun's, and the job's. A command that starts before it has a
// assignment gets no rank.
Subprocess::Environment EnvironmentFor(const v1::Prepare& job, const WorkerDevice& device,
                                       const v1::Assignment& assignment, int port);

// With fixed ranks, those that the workers [first, end) run.
Range RanksOf(const v1::JobSpec& spec, const v1::Assignment& assignment, Range workers);

// Changes the worker's variables into those of one of its fixed ranks.
void SetFixedRank(const v1::JobSpec& spec, const v1::Assignment& assignment, int64_t rank,
                  Subprocess::Environment& variables);

// The file that `word` names, by the environment's PATH if it has no slash.
absl::StatusOr<std::string> FindProgram(const std::string& word,
                                        const Subprocess::Environment& environment);

// A TCP port that nothing uses now.
absl::StatusOr<int> FreePort();

}  // namespace ddp
