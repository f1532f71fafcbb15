#pragma once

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

// The file that `word` names, by the environment's PATH if it has no slash.
absl::StatusOr<std::string> FindProgram(const std::string& word,
                                        const Subprocess::Environment& environment);

// A TCP port that nothing uses now.
absl::StatusOr<int> FreePort();

}  // namespace ddp
