#pragma once

#include "worker/engine/train/training_state.h"
#include "worker/engine/workload/workload.h"
#include "worker/runtime/output/run_recorder.h"

// What the engine gives its RunRecorder. The workload must outlive that.

namespace ddp::engine {

// All steps so far, in place of what it had.
void RecordHistory(runtime::RunRecorder& recorder, const Workload& workload,
                   const TrainingState& state);
// This is on the step's path.
void RecordLatestStep(runtime::RunRecorder& recorder, const Workload& workload,
                      const TrainingState& state);
// Writes all of them, and logs the latest.
void RecordValidations(runtime::RunRecorder& recorder, const Workload& workload,
                       const std::vector<EvalMetrics>& validations);

}  // namespace ddp::engine
