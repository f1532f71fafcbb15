#include "worker/train/journal.h"

#include <sys/resource.h>

#include <absl/strings/str_format.h>

#include "common/json.h"
#include "worker/train/safetensors.h"

namespace ddp {
namespace {

constexpr int kResultFormat = 1;

std::string MetricsLine(const StepRecord& record) {
  v1::StepMetrics metrics;
  metrics.set_step(record.step);
  metrics.set_epoch(record.epoch);
  metrics.set_samples(record.samples);
  metrics.set_loss(record.totals.loss / static_cast<float>(record.samples));
  metrics.set_accuracy(record.totals.correct / static_cast<float>(record.samples));
  return ToJson(metrics, JsonStyle::kOneLine) + "\n";
}

int64_t PeakMemoryBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

}  // namespace

Journal::Journal(Send send) : send_(std::move(send)) {
  constexpr size_t kRoomForRecords = 4096;
  queue_.reserve(kRoomForRecords);
  draining_.reserve(kRoomForRecords);
  result_.set_format_version(kResultFormat);
}

absl::Status Journal::Begin(const std::string& output, const v1::TrainingPlan& plan,
                            const std::string& fingerprint) {
  const std::lock_guard lock(mutex_);
  DDP_ASSIGN_OR_RETURN(folder_, OutputFolder::Claim(output));
  *result_.mutable_plan() = plan;
  result_.set_fingerprint(fingerprint);
  v1::TrainerEvent event;
  *event.mutable_plan() = plan;
  send_(event);
  start_time_ = Clock::now();
  return absl::OkStatus();
}

void Journal::Record(const StepRecord& record) {
  {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(record);
    last_step_time_ = Clock::now();
  }
  // People wait for the first step's news. An error would recur at the next flush.
  if (record.step == 1) Flush().IgnoreError();
}

absl::Status Journal::Flush() {
  const std::lock_guard lock(mutex_);
  return FlushLocked();
}

absl::Status Journal::FlushLocked() {
  if (!folder_ || result_.state() != v1::Job::unknown) return absl::OkStatus();
  draining_.clear();
  {
    const std::lock_guard lock(queue_mutex_);
    if (queue_.empty()) return absl::OkStatus();
    draining_.swap(queue_);
    result_.set_train_seconds(std::chrono::duration<double>(last_step_time_ - start_time_).count());
  }
  std::string lines;
  double loss = 0;
  double samples = 0;
  for (const StepRecord& record : draining_) {
    lines += MetricsLine(record);
    loss += record.totals.loss;
    samples += static_cast<double>(record.samples);
    Count(record);
  }
  result_.set_samples_per_second(static_cast<double>(result_.samples()) / result_.train_seconds());

  v1::TrainerEvent event;
  v1::Progress& progress = *event.mutable_progress();
  progress.set_step(result_.steps());
  progress.set_epoch(draining_.back().epoch);
  progress.set_loss(loss / samples);
  progress.set_samples_per_second(result_.samples_per_second());
  progress.set_seconds_left(result_.train_seconds() / static_cast<double>(result_.steps()) *
                            static_cast<double>(result_.plan().total_steps() - result_.steps()));
  send_(event);
  return folder_->AppendMetrics(lines);
}

void Journal::Count(const StepRecord& record) {
  epoch_loss_ += record.totals.loss;
  epoch_correct_ += static_cast<int64_t>(record.totals.correct);
  epoch_samples_ += record.samples;
  result_.set_steps(record.step);
  result_.set_samples(result_.samples() + record.samples);
  result_.set_train_loss(epoch_loss_ / static_cast<double>(epoch_samples_));
  if (record.step % result_.plan().steps_per_epoch() != 0) return;

  v1::TrainerEvent event;
  event.set_log(absl::StrFormat(
      "epoch %d: loss %.4f, accuracy %.2f%%", record.epoch, result_.train_loss(),
      100.0 * static_cast<double>(epoch_correct_) / static_cast<double>(epoch_samples_)));
  send_(event);
  epoch_loss_ = 0;
  epoch_correct_ = 0;
  epoch_samples_ = 0;
}

absl::Status Journal::Succeed(const Model& model, std::span<const float> weights,
                              const std::optional<Evaluation>& evaluation) {
  const std::lock_guard lock(mutex_);
  if (result_.state() != v1::Job::unknown) return absl::CancelledError("the job was stopped");
  DDP_RETURN_IF_ERROR(FlushLocked());
  DDP_RETURN_IF_ERROR(folder_->Write(kWeightsFile, ToSafetensors(model.parameters(), weights)));
  DDP_ASSIGN_OR_RETURN(const std::string onnx, model.Serialize(weights));
  DDP_RETURN_IF_ERROR(folder_->Write(kModelFile, onnx));
  result_.set_weights_digest(WeightsDigest(model.parameters(), weights));
  if (evaluation) {
    result_.set_test_loss(evaluation->loss);
    result_.set_test_accuracy(evaluation->accuracy);
  }
  return WriteResult(v1::Job::succeeded);
}

std::optional<v1::JobResult> Journal::End(v1::Job::State outcome, const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (!folder_) return std::nullopt;
  if (result_.state() == v1::Job::unknown) {
    // The job has its error already. One more from a full disk would only hide it.
    FlushLocked().IgnoreError();
    result_.set_error(error);
    WriteResult(outcome).IgnoreError();
    result_.set_state(outcome);
  }
  return result_;
}

absl::Status Journal::WriteResult(v1::Job::State outcome) {
  result_.set_peak_memory_bytes(PeakMemoryBytes());
  v1::JobResult result = result_;
  result.set_state(outcome);
  DDP_RETURN_IF_ERROR(folder_->Write(kResultFile, ToJson(result, JsonStyle::kIndented) + "\n"));
  result_ = result;
  return absl::OkStatus();
}

}  // namespace ddp
