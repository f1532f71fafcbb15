#pragma once

#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/backend/device.h"

// `ddpctl evaluate` and `ddpctl predict`, on a job as Workload::LoadTrained takes it. They print
// their results.
namespace ddp::engine {

struct ScoringOptions {
  bool json = false;
  bool raw_outputs = false;
};

absl::Status EvaluateModel(Device& device, const v1::JobSpec& spec, ScoringOptions options);
absl::Status Predict(Device& device, const v1::JobSpec& spec, ScoringOptions options);

}  // namespace ddp::engine
