#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/engine/train/training_state.h"
#include "worker/engine/workload/workload.h"
#include "worker/runtime/checkpoint/checkpoint_file.h"

// The engine's checkpoints.

namespace ddp::engine {

absl::Status WriteCheckpoint(const runtime::OutputFolder& folder, const Workload& workload,
                             const TrainingState& state, const std::string& fingerprint);

// The newest sound checkpoint in the job's output, if any. Damaged ones are named to `warn`.
// It is an error if that checkpoint's math is not the job's.
absl::StatusOr<std::optional<TrainingState>> LoadNewestCheckpoint(
    const Workload& workload, const std::string& fingerprint,
    const std::function<void(const std::string&)>& warn);

}  // namespace ddp::engine
