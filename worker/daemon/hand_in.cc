#include "worker/daemon/hand_in.h"

#include <spdlog/spdlog.h>

#include "common/base/stopwatch.h"
#include "common/base/text.h"

namespace ddp {
namespace {

constexpr double kSecondsBetweenNews = 0.3;
constexpr double kSecondsBeforeWarning = 3;
constexpr double kSecondsForAFailure = 20;

void Warn(const HandIn& task, const std::string& text) {
  spdlog::warn("job {}: {}", Printable(task.sandbox.job().job_id()), Printable(text));
  v1::TrainerEvent event;
  event.set_log("warning: " + Printable(text));
  event.set_standard_error(true);
  task.report(event);
}

absl::StatusOr<std::string> Send(const HandIn& task, const std::vector<ArtifactFile>& files,
                                 bool is_checkpoint) {
  v1::ResultChunk label;
  label.set_job_id(task.sandbox.job().job_id());
  label.set_run_id(task.sandbox.job().run_id());
  label.set_is_checkpoint(is_checkpoint);
  Stopwatch since_news;
  const auto on_chunk = [&] {
    if (since_news.Seconds() < kSecondsBetweenNews) return;
    since_news = {};
    v1::TrainerEvent event;
    event.set_moved(true);
    task.report(event);
  };
  bool warned = false;
  const auto tries_again = [&](const absl::Status& status) {
    if (absl::IsInternal(status) && !std::exchange(warned, true))
      Warn(task,
           absl::StrCat("the coordinator cannot store the job's files yet: ", status.message()));
    return !task.is_overdue();
  };
  return task.artifacts.HandIn(label, files, {on_chunk, tries_again}, task.stop);
}

// The job has not succeeded until its results are in its output.
void StoreResults(const HandIn& task, RemoteOutput& output, v1::TrainerExit& exit) {
  bool warned = false;
  const auto tries_again = [&](const absl::Status& status, double seconds) {
    if (seconds > kSecondsBeforeWarning && !std::exchange(warned, true))
      Warn(task, absl::StrCat("the results wait for the object store: ", status.message()));
    return !task.is_overdue() &&
           (exit.result().state() == v1::Job::succeeded || seconds < kSecondsForAFailure);
  };
  const absl::Status stored =
      output.PutResults(task.generation, task.sandbox.OutputFiles(), {task.stop, tries_again});
  if (stored.ok()) return;
  Warn(task, absl::StrCat("its results did not reach the object store: ", stored.message()));
  if (exit.result().state() != v1::Job::succeeded) return;
  if (absl::IsUnavailable(stored) ||
      absl::IsCancelled(stored)) {  // Another worker will end the job again.
    exit.set_cause(v1::TrainerExit::stopped);
    exit.clear_result();
  } else {
    exit.set_lost_results(Printable(
        absl::StrCat("its results did not reach the object store: ", stored.message(),
                     task.sandbox.job().spec().ship() ? " `ddpctl download` fetches them." : "")));
  }
}

void SendResults(const HandIn& task, v1::TrainerExit& exit) {
  const std::vector<ArtifactFile> files = task.sandbox.ResultFiles(exit);
  const absl::Status sent = files.empty() ? absl::OkStatus() : Send(task, files, false).status();
  if (sent.ok()) return;
  const std::string problem =
      absl::StrCat("its results did not reach the coordinator: ", sent.message());
  const std::string place = task.sandbox.OnlyPlaceOfResults();
  const bool succeeded = exit.result().state() == v1::Job::succeeded;
  if (succeeded && IsPassing(sent)) {  // Another worker will end the job again.
    exit.set_cause(v1::TrainerExit::stopped);
    exit.clear_result();
  } else if (!place.empty()) {
    exit.set_lost_results(
        Printable(absl::StrCat(problem, " They are in ", place, " on that host.")));
  }
  Warn(task, problem);
}

void SendCheckpoint(const HandIn& task, v1::TrainerExit& exit) {
  const v1::CheckpointPlace& latest = task.checkpoints.rbegin()->second;
  v1::KeptCheckpoint& kept = *exit.mutable_checkpoint();
  kept.set_step(latest.step());
  kept.set_job_number(latest.job_number());
  RemoteOutput* remote = task.sandbox.remote_output();
  const auto goes_on = [&, watch = Stopwatch()] {
    return !task.stop.stop_requested() && !task.is_overdue() &&
           watch.Seconds() < kSecondsForAFailure;
  };
  if (remote != nullptr && remote->Flush(goes_on)) return;
  if (remote == nullptr && !task.sandbox.job().spec().ship()) return;
  const std::vector<ArtifactFile> files = task.sandbox.CheckpointFiles(task.checkpoints);
  if (files.empty()) return;
  int64_t bytes = 0;
  for (const ArtifactFile& each : files) bytes += each.file.size;
  const absl::StatusOr<std::string> id =
      bytes > kMaxUploadBytes ? BadInput("it exceeds ", FormatBytes(kMaxUploadBytes), ".")
                              : Send(task, files, true);
  if (id.ok()) return kept.set_artifact(*id);
  // The local copy ends with this trainer.
  if (remote != nullptr && remote->Flush([&] { return !task.stop.stop_requested(); })) return;
  Warn(task,
       absl::StrCat("the coordinator has no copy of the checkpoint, so only workers that see ",
                    latest.output(), " can continue from it: ", id.status().message()));
}

}  // namespace

void HandIn::Run(v1::TrainerExit& exit) const {
  exit.clear_checkpoint();
  if (RemoteOutput* remote = sandbox.remote_output(); remote != nullptr && exit.has_result()) {
    const bool succeeded = exit.result().state() == v1::Job::succeeded;
    if (succeeded) remote->Flush([this] { return !stop.stop_requested() && !is_overdue(); });
    StoreResults(*this, *remote, exit);
  }
  SendResults(*this, exit);
  if (!checkpoints.empty() && exit.result().state() != v1::Job::succeeded)
    SendCheckpoint(*this, exit);
  exit.clear_written();
}

}  // namespace ddp
