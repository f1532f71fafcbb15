#include "worker/engine/train/run_recorder.h"

#include <absl/strings/str_format.h>

#include "common/base/text.h"
#include "common/job/json.h"
#include "common/os/pages.h"
#include "worker/engine/workload/optimizer.h"
#include "worker/engine/workload/safetensors.h"
#include "worker/runtime/comm/membership.h"

namespace ddp::engine {
namespace {

constexpr int kResultFormat = 1;

std::string MetricsLine(const Workload& workload, int64_t step, const BatchStats& stats) {
  const StepPlan plan = workload.schedule.Plan(step);
  v1::StepMetrics metrics;
  metrics.set_step(step + 1);
  metrics.set_epoch(plan.epoch + 1);
  metrics.set_samples(plan.positions.size());
  metrics.set_loss(stats.loss / DivisorFor(stats.weight));
  if (stats.guesses > 0) metrics.set_accuracy(stats.correct / stats.guesses);
  metrics.set_lr(static_cast<float>(workload.spec.optimizer().lr()) *
                 ValuesForStep(workload.spec, workload.schedule, step).rate_factor);
  return ToJson(metrics, JsonStyle::kOneLine) + "\n";
}

std::string InWords(const EvalMetrics& score) {
  return absl::StrFormat(
      "loss %.4f%s", score.mean_loss(),
      score.guesses > 0 ? absl::StrFormat(", accuracy %.2f%%", 100 * score.accuracy()) : "");
}

}  // namespace

void RunRecorder::Report(int64_t generation, v1::TrainerEvent event) const {
  event.set_generation(generation);
  send_(event);
}

void RunRecorder::Warn(const std::string& text) const {
  v1::TrainerEvent event;
  event.set_log("warning: " + Printable(text));
  send_(event);
}

void RunRecorder::Begin(int64_t generation, std::shared_ptr<runtime::OutputFolder> folder,
                        const Workload& workload, const TrainingState& state,
                        v1::JobResult result) {
  const std::scoped_lock lock(mutex_, queue_mutex_);
  generation_ = generation;
  folder_ = std::move(folder);
  workload_ = &workload;
  history_ = state.history;
  queue_.clear();
  posted_.reset();
  train_seconds_ = state.train_seconds;
  first_step_ = true;
  steps_written_ = 0;
  steps_reported_ = state.steps();
  result_ = std::move(result);
  result_.set_format_version(kResultFormat);
  v1::TrainerEvent event;
  *event.mutable_plan() = result_.plan();
  Report(generation_, event);
}

void RunRecorder::Resign() {
  const std::lock_guard lock(mutex_);
  folder_ = nullptr;
}

void RunRecorder::Record(BatchStats stats, double train_seconds) {
  {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(stats);
    train_seconds_ = train_seconds;
    if (!std::exchange(first_step_, false)) return;
  }
  // People wait for the news of a generation's first step. A flush under way will bring it too.
  if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) ReportProgress();
}

void RunRecorder::Post(v1::TrainerEvent event) {
  const std::lock_guard lock(queue_mutex_);
  posted_ = std::move(event);
}

void RunRecorder::Flush() {
  const std::lock_guard lock(mutex_);
  if (folder_ == nullptr || result_.state() != v1::Job::unknown) return;
  ReportProgress();
  ReportPosted();
  const absl::Status written = WriteMetrics();
  const bool failing = !written.ok() && !runtime::IsPeerLost(written);
  if (!std::exchange(warned_, failing) && failing)
    Warn(absl::StrCat(written.message(), "; the lines are kept until there is room"));
}

void RunRecorder::ReportPosted() {
  std::unique_lock lock(queue_mutex_);
  std::optional<v1::TrainerEvent> posted = std::exchange(posted_, std::nullopt);
  lock.unlock();
  if (posted) Report(generation_, *std::move(posted));
}

void RunRecorder::TakeQueued() {
  const std::lock_guard lock(queue_mutex_);
  history_.insert(history_.end(), queue_.begin(), queue_.end());
  queue_.clear();
  result_.set_train_seconds(train_seconds_);
  result_.set_steps(std::ssize(history_));
  result_.set_samples(workload_->schedule.SamplesIn(result_.steps()));
  if (train_seconds_ > 0)
    result_.set_samples_per_second(static_cast<double>(result_.samples()) / train_seconds_);
}

void RunRecorder::ReportProgress() {
  TakeQueued();
  const Schedule& schedule = workload_->schedule;
  const Range steps = {std::exchange(steps_reported_, result_.steps()), result_.steps()};
  if (steps.empty()) return;
  const int64_t length = schedule.steps_per_epoch();
  v1::TrainerEvent event;
  for (int64_t epoch = steps.first / length + 1; epoch * length <= steps.end; ++epoch) {
    const EvalMetrics score = Summarize(history_, {(epoch - 1) * length, epoch * length});
    event.set_log(absl::StrCat("epoch ", epoch, ": ", InWords(score)));
    send_(event);
  }
  v1::Progress& progress = *event.mutable_progress();
  progress.set_step(steps.end);
  progress.set_epoch(DivideUp(steps.end, length));
  progress.set_loss(Summarize(history_, steps).mean_loss());
  progress.set_samples_per_second(result_.samples_per_second());
  progress.set_seconds_left(result_.train_seconds() / static_cast<double>(steps.end) *
                            static_cast<double>(schedule.total_steps() - steps.end));
  Report(generation_, event);
}

absl::Status RunRecorder::WriteMetrics() {
  std::string lines;
  for (int64_t step = steps_written_; step < std::ssize(history_); ++step) {
    lines += MetricsLine(*workload_, step, history_[step]);
  }
  DDP_RETURN_IF_ERROR(folder_->AppendMetrics(lines));
  steps_written_ = std::ssize(history_);
  return absl::OkStatus();
}

absl::Status RunRecorder::WriteValidations(const std::vector<EvalMetrics>& validations) {
  std::string lines;
  for (const EvalMetrics& score : validations)
    lines += ToJson(Describe(score, workload_->spec, result_.plan().validation_samples()),
                    JsonStyle::kOneLine) +
             "\n";
  return folder_->WriteValidations(lines);
}

void RunRecorder::Validated(const std::vector<EvalMetrics>& validations) {
  const std::lock_guard lock(mutex_);
  if (folder_ == nullptr || validations.empty()) return;
  ReportProgress();
  v1::TrainerEvent event;
  event.set_log(absl::StrCat("validation after step ", validations.back().step, ": ",
                             InWords(validations.back())));
  send_(event);
  if (const absl::Status written = WriteValidations(validations);
      !written.ok() && !runtime::IsPeerLost(written))
    Warn(std::string(written.message()));
}

absl::Status RunRecorder::Succeed(std::span<const float> weights, const v1::JobResult& findings) {
  const std::lock_guard lock(mutex_);
  if (result_.state() != v1::Job::unknown) return runtime::GenerationOver();
  const Model& model = workload_->model;
  ReportProgress();
  ReportPosted();
  DDP_RETURN_IF_ERROR(WriteMetrics());
  DDP_RETURN_IF_ERROR(folder_->Write(
      runtime::kWeightsFile, ToSafetensors(model.parameters(), weights, workload_->schema)));
  DDP_ASSIGN_OR_RETURN(const std::string onnx, model.Serialize(weights));
  DDP_RETURN_IF_ERROR(folder_->Write(runtime::kModelFile, onnx));
  result_.set_weights_digest(WeightsDigest(model.parameters(), weights));
  result_.MergeFrom(findings);
  if (findings.has_test()) result_.set_test_loss(findings.test().loss());
  if (findings.test().has_accuracy()) result_.set_test_accuracy(findings.test().accuracy());
  return WriteResult(v1::Job::succeeded);
}

std::optional<v1::JobResult> RunRecorder::End(v1::Job::State outcome, const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (folder_ == nullptr) return std::nullopt;
  if (result_.state() != v1::Job::unknown) return result_;
  // The job has its error already. One more from a full disk would only hide it.
  ReportProgress();
  WriteMetrics().IgnoreError();
  if (outcome != v1::Job::failed && outcome != v1::Job::cancelled) return std::nullopt;
  result_.set_error(error);
  WriteResult(outcome).IgnoreError();
  result_.set_state(outcome);
  return result_;
}

absl::Status RunRecorder::WriteResult(v1::Job::State outcome) {
  const Schedule& schedule = workload_->schedule;
  if (const int64_t steps = result_.steps(); steps > 0) {
    result_.set_train_loss(
        Summarize(history_, {schedule.Plan(steps - 1).epoch * schedule.steps_per_epoch(), steps})
            .mean_loss());
  }
  result_.set_peak_memory_bytes(PeakResidentBytes());
  v1::JobResult result = result_;
  result.set_state(outcome);
  DDP_RETURN_IF_ERROR(
      folder_->Write(runtime::kResultFile, ToJson(result, JsonStyle::kIndented) + "\n"));
  result_ = result;
  return absl::OkStatus();
}

}  // namespace ddp::engine
