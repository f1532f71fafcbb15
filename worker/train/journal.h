#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "ddp/v1/trainer.pb.h"
#include "worker/graph/model.h"
#include "worker/train/output_folder.h"

namespace ddp {

struct StepRecord {
  int64_t step = 0;  // Step and epoch count from 1.
  int64_t epoch = 0;
  int64_t samples = 0;
  Totals totals;
};

struct Evaluation {
  double loss = 0;
  double accuracy = 0;
};

// What rank 0 tells the world: progress events and the output folder. Thread-safe.
class Journal {
 public:
  using Send = std::function<void(const v1::TrainerEvent&)>;

  explicit Journal(Send send);

  // Claims the output folder, and starts the clock.
  absl::Status Begin(const std::string& output, const v1::TrainingPlan& plan,
                     const std::string& fingerprint);

  // This is on the step's path. It only queues the record.
  void Record(const StepRecord& record);

  // Writes and reports the queued records. Call it a few times a second, on another thread.
  absl::Status Flush();

  // Writes the model and the result.
  absl::Status Succeed(const Model& model, std::span<const float> weights,
                       const std::optional<Evaluation>& evaluation);

  // Writes the result, unless there is one. Returns the one that stands, if training began.
  std::optional<v1::JobResult> End(v1::Job::State outcome, const std::string& error);

 private:
  using Clock = std::chrono::steady_clock;

  absl::Status FlushLocked();
  absl::Status WriteResult(v1::Job::State outcome);
  void Count(const StepRecord& record);

  const Send send_;

  std::mutex queue_mutex_;  // Never held during I/O.
  std::vector<StepRecord> queue_;
  Clock::time_point last_step_time_;

  std::mutex mutex_;
  std::optional<OutputFolder> folder_;
  std::vector<StepRecord> draining_;
  v1::JobResult result_;
  Clock::time_point start_time_;
  double epoch_loss_ = 0;
  int64_t epoch_correct_ = 0;
  int64_t epoch_samples_ = 0;
};

}  // namespace ddp
