#pragma once

#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/backend/device.h"

// `ddpctl evaluate` and `ddpctl predict`, on a job as Workload::LoadTrained takes it. They print
// their results.
namespace ddp::engine {

struct ScoringOptions {
  std::string weights;
  bool json = false;
  bool raw_outputs = false;
};

absl::Status EvaluateModel(Device& device, const v1::JobSpec& spec, const ScoringOptions& options);
absl::Status Predict(Device& device, const v1::JobSpec& spec, const ScoringOptions& options);

}  // namespace ddp::engine
