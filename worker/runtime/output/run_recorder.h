#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <thread>

#include "ddp/v1/trainer.pb.h"
#include "worker/runtime/output/output_folder.h"
#include "worker/runtime/output/run_history.h"

namespace ddp::runtime {

// What the leading rank tells the world: its progress, metrics.jsonl and the result. A thread of
// its own does that a few times a second, so that a slow disk holds up no step. Thread-safe.
class RunRecorder {
 public:
  using Send = std::function<void(const v1::TrainerEvent&)>;
  using Edit = std::function<void(RunHistory&)>;
  using WriteModel = std::function<absl::Status(const OutputFolder&)>;

  // With `keeps_lines`, the history has all of its lines, and not only those still to be written.
  RunRecorder(Send send, v1::JobResult provenance, bool keeps_lines);

  // Makes this rank the leading one. `folder` is null for a job without an output.
  void Lead(int64_t generation, std::shared_ptr<OutputFolder> folder);
  void Resign();

  void SetPlan(v1::TrainingPlan plan);
  // To the coordinator, the plan also means that all ranks have the job's state.
  void AnnouncePlan();
  // Sends it in the generation's name, if this rank leads.
  void Announce(v1::TrainerEvent event);

  // These three are on the step's path. They only queue their work.
  void Record(Edit edit);
  void Log(std::string text);  // After the progress up to here.
  void PostTimes(v1::AllRankTimes times);

  // Forgets the history. `fill` makes the one that takes its place, in metrics.jsonl too.
  void Rewrite(Edit fill);
  RunHistory History();

  void Warn(const std::string& text) const;
  // Does what is queued, now.
  void Flush();
  void WriteValidations(absl::string_view all_lines);

  // Writes the model's files and the result, which also gets all that `findings` has.
  absl::Status Succeed(const v1::JobResult& findings, const WriteModel& write_model);
  // Writes the result, unless there is one. Returns the one that stands, if this rank has one.
  std::optional<v1::JobResult> End(v1::Job::State outcome, const std::string& error);

 private:
  void Serve(const std::stop_token& closing);
  void ReportNews();
  void ReportProgress();
  void Report(v1::TrainerEvent event) const;
  absl::Status WriteMetrics();
  v1::JobResult Summary(v1::Job::State outcome) const;
  absl::Status WriteResult(const v1::JobResult& result) const;

  const Send send_;
  const v1::JobResult provenance_;
  const bool keeps_lines_;

  std::mutex queue_mutex_;  // Never held during I/O.
  std::condition_variable_any hurried_;
  struct Queue {
    std::vector<Edit> edits;
    std::vector<std::string> log;
    std::optional<v1::AllRankTimes> times;
  } queue_;
  bool awaits_first_step_ = false;  // People wait for that news, so it goes out at once.

  std::mutex mutex_;
  std::optional<int64_t> generation_;  // While it leads.
  std::shared_ptr<OutputFolder> folder_;
  v1::TrainingPlan plan_;
  RunHistory history_;
  std::optional<size_t> written_;  // Bytes of the history's lines. Absent until the file is begun.
  double reported_loss_ = 0;
  bool warned_ = false;
  std::optional<v1::JobResult> result_;

  std::jthread thread_;
};

absl::Status WriteResultFile(const OutputFolder& folder, const v1::JobResult& result);

}  // namespace ddp::runtime
