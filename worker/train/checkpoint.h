#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "worker/train/output_folder.h"
#include "worker/train/training_state.h"
#include "worker/train/workload.h"

// The checkpoint format, which docs/fault-tolerance.md describes.

namespace ddp {

// Relative to the output folder.
std::string CheckpointName(int64_t steps);

// The paths of an output folder's checkpoints, by step.
std::map<int64_t, std::string> ListCheckpoints(const std::string& output);

absl::Status WriteCheckpoint(const OutputFolder& folder, const Workload& workload,
                             const TrainingState& state, const std::string& fingerprint);

// The newest sound checkpoint in the job's output, if any. Damaged ones are named to `warn`.
// It is an error if that checkpoint's math is not the job's.
absl::StatusOr<std::optional<TrainingState>> LoadNewestCheckpoint(
    const Workload& workload, const std::string& fingerprint,
    const std::function<void(const std::string&)>& warn);

}  // namespace ddp
