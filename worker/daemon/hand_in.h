#pragma once

#include "worker/daemon/sandbox/job_sandbox.h"

namespace ddp {

// Sends what a trainer has left to the coordinator. That comes before its exit is reported, so a
// job that has succeeded has its results, and one that has paused its checkpoint.
struct HandIn {
  // Changes `exit` if the results did not arrive, and adds the checkpoint.
  void Run(v1::TrainerExit& exit) const;

  const JobSandbox& sandbox;
  int64_t generation = 0;
  const ArtifactClient& artifacts;
  // By job number. Empty unless they are wanted.
  std::map<int, v1::CheckpointPlace> checkpoints;
  std::function<void(const v1::TrainerEvent&)> report;
  // Whether someone has waited long enough for this worker.
  std::function<bool()> is_overdue;
  std::stop_token stop;
};

}  // namespace ddp
