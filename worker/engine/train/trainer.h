#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "common/base/stopwatch.h"
#include "worker/engine/train/checkpoint_writer.h"
#include "worker/engine/train/rendezvous.h"
#include "worker/engine/train/run_recorder.h"
#include "worker/engine/train/step_executor.h"
#include "worker/engine/train/sync_point.h"
#include "worker/engine/train/trace.h"

namespace ddp::engine {

inline absl::Status Diverged(absl::string_view what) {
  return BadInput(what, ". Lower optimizer.lr, or check that the data is normalized.");
}

// One worker's part in a job, through all of its generations.
class Trainer {
 public:
  Trainer(const Workload& workload, Device& device, RunRecorder& recorder, std::string run_id);
  ~Trainer() { device_.Trace(nullptr); }

  // Takes part in one generation: catches up, trains to the job's end, evaluates and, as rank 0,
  // writes the results. After PeerLost the state is that of a whole step, ready for the next call.
  absl::Status Run(int64_t generation, const runtime::Membership& membership);

  // Writes a checkpoint now, in the name of `generation`, or with 0 only if this is the writer.
  absl::Status Save(int64_t generation);

  // Any thread may ask.
  double longest_step_seconds() const { return longest_step_seconds_; }

 private:
  int64_t steps() const { return state_.steps(); }
  bool leads() const { return membership_->rank == 0; }
  StateVersion standing() const {
    return {rollbacks_, steps(), std::ssize(state_.validations), state_.best_weights ? 1 : 0};
  }
  bool finished() const {
    return steps() == schedule_.total_steps() || ShouldStop(state_.validations, spec_.evaluation());
  }

  absl::Status Participate();
  absl::Status CatchUp();
  absl::Status CompareEngines();
  absl::Status HandOver(const RecoveryPlan& handover, bool with_values);
  // These four are in trainer_sharing.cc.
  absl::StatusOr<Strategy> AgreeOnStrategy();
  absl::Status CatchUpInPieces();
  // The first `count` values, on rank 0 or on all. Every rank must call it.
  absl::StatusOr<std::vector<float>> GatherValues(int64_t count, bool everywhere);
  absl::Status Rebalance(Balance& balance);
  absl::StatusOr<StateVersion> Restore();
  absl::Status TakeOutput(const std::string& transport);
  absl::Status CheckOutputIsShared();

  absl::Status TrainUntil(int64_t end);

  absl::Status Collect();

  // Returns the step of the next one.
  absl::StatusOr<int64_t> SyncPoint(Balance& balance);
  absl::StatusOr<std::string> DigestWithAudits(const TrainingState& state);
  absl::Status RollBack(v1::Dispute dispute);
  int64_t StepsToNextRollCall() const;
  bool CheckpointIsDue() const;

  absl::Status Conclude();
  absl::Status WriteTrace();
  absl::StatusOr<EvalMetrics> Evaluate(Phase phase);
  // 0 without validation data.
  int64_t StepsBetweenValidations() const;
  // Returns whether it validated, with the best result so far.
  absl::StatusOr<bool> ValidateIfDue();

  absl::StatusOr<std::shared_ptr<TrainingState>> Snapshot();
  void Adopt(TrainingState state);

  const Workload& workload_;
  const v1::JobSpec& spec_;
  const Schedule& schedule_;
  Device& device_;
  RunRecorder& recorder_;
  const std::string run_id_;
  const std::string fingerprint_;
  StepExecutor executor_;
  CheckpointWriter checkpoints_;

  TrainingState state_;  // Without its values, which the replica has.
  int64_t rollbacks_ = 0;
  // The latest state on which all ranks agreed.
  std::shared_ptr<const TrainingState> verified_;
  Stopwatch since_check_;
  Stopwatch since_checkpoint_;
  Trace trace_;
  Profile profile_;
  std::atomic<double> longest_step_seconds_ = 0;
  double step_end_ = 0;  // In the trace.

  // Of the present generation.
  int64_t generation_ = 0;
  const runtime::Membership* membership_ = nullptr;
  std::string strategy_reason_;
  std::shared_ptr<runtime::OutputFolder> folder_;  // Only as rank 0.
  Stopwatch since_step_;
  struct Stretch {  // Since the previous roll call.
    Stopwatch watch;
    int64_t steps = 0;
    int64_t samples = 0;
    bool ends_in_check = true;
  } stretch_;
};

}  // namespace ddp::engine
