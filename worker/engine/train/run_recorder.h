#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "ddp/v1/trainer.pb.h"
#include "worker/engine/train/training_state.h"
#include "worker/engine/workload/workload.h"
#include "worker/runtime/output/output_folder.h"

namespace ddp::engine {

// What a trainer tells the world: its events and, while it is rank 0, the output folder.
// Thread-safe.
class RunRecorder {
 public:
  using Send = std::function<void(const v1::TrainerEvent&)>;

  explicit RunRecorder(Send send) : send_(std::move(send)) {}

  // Sends an event in the name of `generation`.
  void Report(int64_t generation, v1::TrainerEvent event) const;
  void Warn(const std::string& text) const;

  // Makes this trainer the writer, from `state` on. `workload` must outlive the journal's use.
  void Begin(int64_t generation, std::shared_ptr<runtime::OutputFolder> folder,
             const Workload& workload, const TrainingState& state, v1::JobResult result);
  void Resign();

  // This is on the step's path. It only queues the step.
  void Record(BatchStats stats, double train_seconds);

  // Queues an event for the next flush, in place of the one queued before.
  void Post(v1::TrainerEvent event);

  // Writes and reports the queued steps. Call it a few times a second, on another thread.
  void Flush();

  // Writes all of the validations so far, and logs the latest.
  void Validated(const std::vector<EvalMetrics>& validations);

  // Writes the model and the result, which gets its evaluations from `findings`.
  absl::Status Succeed(std::span<const float> weights, const v1::JobResult& findings);

  // Writes the result, unless there is one. Returns the one that stands, if this is the writer.
  std::optional<v1::JobResult> End(v1::Job::State outcome, const std::string& error);

 private:
  void TakeQueued();
  void ReportProgress();
  void ReportPosted();
  absl::Status WriteMetrics();
  absl::Status WriteValidations(const std::vector<EvalMetrics>& validations);
  absl::Status WriteResult(v1::Job::State outcome);

  const Send send_;

  std::mutex queue_mutex_;  // Never held during I/O.
  std::vector<BatchStats> queue_;
  double train_seconds_ = 0;
  bool first_step_ = false;
  std::optional<v1::TrainerEvent> posted_;

  std::mutex mutex_;
  int64_t generation_ = 0;
  std::shared_ptr<runtime::OutputFolder> folder_;
  const Workload* workload_ = nullptr;
  std::vector<BatchStats> history_;
  int64_t steps_written_ = 0;
  int64_t steps_reported_ = 0;
  bool warned_ = false;
  v1::JobResult result_;
};

}  // namespace ddp::engine
