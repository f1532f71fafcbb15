#pragma once

#include "ddp/v1/stored.pb.h"
#include "worker/engine/workload/workload.h"

// A resumed job may change its learning rates, if it asks to.
namespace ddp::engine {

// The keys of Workload::Math that decide them.
std::set<std::string> RateKeys(const Workload& workload);

// Empty if the job has the rates that it had in this checkpoint.
std::optional<v1::Reschedule> RescheduleSince(const v1::CheckpointHeader& checkpoint,
                                              const Workload& workload);

// The one that this step, counted from 0, was trained with.
float RateAt(const Workload& workload, const std::vector<v1::Reschedule>& changes, int64_t step);

}  // namespace ddp::engine
