#include "worker/runtime/output/run_recorder.h"

#include "common/base/text.h"
#include "common/job/json.h"
#include "common/os/pages.h"
#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {
namespace {

constexpr int kResultFormat = 1;
constexpr auto kFlushInterval = std::chrono::milliseconds(200);

}  // namespace

RunRecorder::RunRecorder(Send send, v1::JobResult provenance, bool keeps_lines)
    : send_(std::move(send)),
      provenance_(std::move(provenance)),
      keeps_lines_(keeps_lines),
      thread_([this](const std::stop_token& closing) { Serve(closing); }) {}

void RunRecorder::Serve(const std::stop_token& closing) {
  while (!closing.stop_requested()) {
    Flush();
    std::unique_lock lock(queue_mutex_);
    hurried_.wait_for(lock, closing, kFlushInterval,
                      [this] { return awaits_first_step_ && !queue_.edits.empty(); });
  }
}

void RunRecorder::Lead(int64_t generation, std::shared_ptr<OutputFolder> folder) {
  const std::scoped_lock lock(mutex_, queue_mutex_);
  generation_ = generation;
  folder_ = std::move(folder);
  written_.reset();
  result_.reset();
  queue_.times.reset();
  awaits_first_step_ = true;
}

void RunRecorder::Resign() {
  const std::scoped_lock lock(mutex_, queue_mutex_);
  generation_.reset();
  folder_ = nullptr;
  awaits_first_step_ = false;
}

void RunRecorder::SetPlan(v1::TrainingPlan plan) {
  const std::lock_guard lock(mutex_);
  plan_ = std::move(plan);
}

void RunRecorder::AnnouncePlan() {
  const std::lock_guard lock(mutex_);
  v1::TrainerEvent event;
  *event.mutable_plan() = plan_;
  Report(std::move(event));
}

void RunRecorder::Announce(v1::TrainerEvent event) {
  const std::lock_guard lock(mutex_);
  Report(std::move(event));
}

void RunRecorder::Record(Edit edit) {
  const std::lock_guard lock(queue_mutex_);
  queue_.edits.push_back(std::move(edit));
  if (awaits_first_step_) hurried_.notify_one();
}

void RunRecorder::Log(std::string text) {
  const std::lock_guard lock(queue_mutex_);
  queue_.log.push_back(std::move(text));
}

void RunRecorder::PostTimes(v1::AllRankTimes times) {
  const std::lock_guard lock(queue_mutex_);
  queue_.times = std::move(times);
}

void RunRecorder::Rewrite(Edit fill) {
  const std::scoped_lock lock(mutex_, queue_mutex_);
  history_ = {};
  written_.reset();
  queue_.edits = {[fill = std::move(fill)](RunHistory& history) {
    fill(history);
    history.unreported = {};
  }};
}

RunHistory RunRecorder::History() {
  Flush();
  const std::lock_guard lock(mutex_);
  return history_;
}

void RunRecorder::Warn(const std::string& text) const {
  v1::TrainerEvent event;
  event.set_log("warning: " + Printable(text));
  event.set_standard_error(true);
  send_(event);
}

void RunRecorder::Report(v1::TrainerEvent event) const {
  if (!generation_ || result_) return;
  event.set_generation(*generation_);
  send_(event);
}

void RunRecorder::Flush() {
  const std::lock_guard lock(mutex_);
  ReportNews();
  // Until there is a line, the file may have a history that this rank is still to load.
  if (result_ || history_.lines.empty()) return;
  const absl::Status written = WriteMetrics();
  const bool failing = !written.ok() && !IsPeerLost(written);
  if (!std::exchange(warned_, failing) && failing)
    Warn(absl::StrCat(written.message(), "; the lines are kept until there is room"));
}

void RunRecorder::ReportNews() {
  std::unique_lock lock(queue_mutex_);
  Queue queue = std::exchange(queue_, {});
  lock.unlock();
  for (const Edit& edit : queue.edits) edit(history_);
  v1::TrainerEvent event;
  if (queue.times) {
    *event.mutable_times() = *std::move(queue.times);
    Report(event);
  }
  if (history_.unreported.any) ReportProgress();
  for (std::string& text : queue.log) {
    event.set_log(std::move(text));
    Report(event);
  }
}

void RunRecorder::ReportProgress() {
  if (const RunHistory::Mean loss = std::exchange(history_.unreported, {}).loss; loss.weight > 0)
    reported_loss_ = loss.value();
  const int64_t step = history_.latest.step;
  v1::TrainerEvent event;
  v1::Progress& progress = *event.mutable_progress();
  progress.set_step(step);
  progress.set_epoch(history_.latest.epoch);
  progress.set_loss(reported_loss_);
  progress.set_samples_per_second(Summary(v1::Job::unknown).samples_per_second());
  progress.set_seconds_left(history_.seconds / static_cast<double>(step) *
                            static_cast<double>(std::max<int64_t>(plan_.total_steps() - step, 0)));
  progress.mutable_metrics()->insert(history_.metrics.begin(), history_.metrics.end());
  Report(std::move(event));
  const std::lock_guard lock(queue_mutex_);
  awaits_first_step_ = false;
}

absl::Status RunRecorder::WriteMetrics() {
  if (folder_ != nullptr) {
    if (!written_) folder_->BeginMetricsAnew();
    DDP_RETURN_IF_ERROR(
        folder_->AppendMetrics(absl::string_view(history_.lines).substr(written_.value_or(0))));
  }
  if (!keeps_lines_) history_.lines.clear();
  written_ = history_.lines.size();
  return absl::OkStatus();
}

void RunRecorder::WriteValidations(absl::string_view all_lines) {
  const std::lock_guard lock(mutex_);
  if (folder_ == nullptr) return;
  ReportNews();
  const absl::Status written = folder_->WriteValidations(all_lines);
  if (!written.ok() && !IsPeerLost(written)) Warn(std::string(written.message()));
}

absl::Status RunRecorder::Succeed(const v1::JobResult& findings, const WriteModel& write_model) {
  const std::lock_guard lock(mutex_);
  if (result_ && result_->state() != v1::Job::succeeded) return GenerationOver();
  ReportNews();
  history_.EndStep();
  DDP_RETURN_IF_ERROR(WriteMetrics());
  if (folder_ != nullptr) DDP_RETURN_IF_ERROR(write_model(*folder_));
  v1::JobResult result = Summary(v1::Job::succeeded);
  result.MergeFrom(findings);
  DDP_RETURN_IF_ERROR(WriteResult(result));
  result_ = std::move(result);
  return absl::OkStatus();
}

std::optional<v1::JobResult> RunRecorder::End(v1::Job::State outcome, const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (result_ || !generation_) return result_;
  ReportNews();
  history_.EndStep();
  // The job has its error already. One more from a full disk would only hide it.
  WriteMetrics().IgnoreError();
  if (outcome != v1::Job::failed && outcome != v1::Job::cancelled) return std::nullopt;
  result_ = Summary(outcome);
  result_->set_error(error);
  WriteResult(*result_).IgnoreError();
  return result_;
}

v1::JobResult RunRecorder::Summary(v1::Job::State outcome) const {
  v1::JobResult result = provenance_;
  result.set_format_version(kResultFormat);
  result.set_state(outcome);
  result.set_steps(history_.latest.step);
  result.set_samples(history_.samples);
  result.set_train_seconds(history_.seconds);
  if (history_.seconds > 0)
    result.set_samples_per_second(static_cast<double>(history_.samples) / history_.seconds);
  if (result.steps() > 0) result.set_train_loss(history_.epoch_loss.value());
  *result.mutable_plan() = plan_;
  result.set_peak_memory_bytes(PeakResidentBytes());
  return result;
}

absl::Status RunRecorder::WriteResult(const v1::JobResult& result) const {
  return folder_ != nullptr ? WriteResultFile(*folder_, result) : absl::OkStatus();
}

absl::Status WriteResultFile(const OutputFolder& folder, const v1::JobResult& result) {
  return folder.Write(kResultFile, ToJson(result, JsonStyle::kIndented) + "\n");
}

}  // namespace ddp::runtime
