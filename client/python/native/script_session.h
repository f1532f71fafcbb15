#pragma once

#include "worker/runtime/elastic/load_balancer.h"
#include "worker/runtime/elastic/lockstep.h"
#include "worker/runtime/elastic/output_sites.h"

namespace ddp::python {

// What a ddpctl.Job asks of the runtime. After Cancelled or Aborted, call ReportLeaving and end the
// process.
class ScriptSession {
 public:
  using Snapshot = runtime::Lockstep::Snapshot;

  // Without a `link` the script runs by itself. `balance_seconds` is as in LoadBalancer::Options.
  ScriptSession(runtime::SupervisorLink* link, runtime::RunSettings settings,
                runtime::NamedTexts description, v1::TrainingPlan plan, double balance_seconds);

  runtime::Lockstep& lockstep() { return lockstep_; }
  runtime::ElasticSession& session() { return session_; }
  v1::TrainingPlan& plan() { return plan_; }

  // Takes what the constructor takes. The plan keeps the warnings of the earlier jobs.
  void BeginNextJob(runtime::RunSettings settings, runtime::NamedTexts description,
                    v1::TrainingPlan plan, double balance_seconds);

  // As Lockstep's. The output then goes to whichever rank leads.
  absl::StatusOr<runtime::SavedState> Enter(const Snapshot& snapshot);
  absl::Status Admit(const Snapshot& snapshot);
  absl::Status Commit(const std::function<absl::Status()>& attempt);

  runtime::OutputSites& sites() { return sites_; }
  bool is_finished() const { return finished_; }
  std::optional<v1::Stop> Notice() { return link_.Notice(); }
  // As of the latest backward pass, so all ranks agree.
  bool someone_has_notice() const { return someone_has_notice_; }

  // By rank among Lockstep::Ranks, its run of this many micro-batches.
  std::vector<Range> Shares(int64_t micro_batches);
  // Within an attempt. The ranks' times change the later shares.
  absl::StatusOr<std::vector<v1::RankReport>> GatherBackward(v1::RankReport own);

  // Compares the ranks' `digests`, which it asks for only if there are several ranks.
  absl::Status CheckReplicas(const std::string& activity,
                             const std::function<absl::StatusOr<runtime::NamedTexts>()>& digests);

  // Puts it into the job's status and result, once. Returns whether it is new.
  bool AddWarning(const std::string& text);

  // `total_steps` is 0 if it is not known.
  absl::Status BeginLoop(int64_t total_steps);
  void BeginStep(int64_t step, int64_t epoch, int64_t samples);
  void AddLoss(double mean);
  void LoadHistory(runtime::RunHistory history);
  // Only a rank that writes it takes the snapshot.
  absl::Status SaveCheckpoint(const Snapshot& snapshot, std::optional<int64_t> best_step,
                              bool is_manifest);

  absl::Status Finish(const std::string& digest,
                      const runtime::RunRecorder::WriteModel& write_model);
  // Call it after Finish, as Python exits. Only the process's end shows whether the script failed.
  void FailIfExitStatusIsBad();
  void Fail(const std::string& error);
  void ReportLeaving(const absl::Status& why);

 private:
  absl::Status FollowLead();
  void ReportReady();
  void PublishPlan();
  runtime::LoadBalancer& Balancer();
  absl::Status Explain(const std::vector<int>& ranks, std::span<const v1::RankReport> reports);

  runtime::SoloLink solo_;
  runtime::SupervisorLink& link_;
  runtime::ElasticSession session_;
  runtime::Lockstep lockstep_;
  v1::TrainingPlan plan_;
  std::string library_;  // That moves the gradients, if it is not the session's own group.
  double balance_seconds_;
  runtime::NamedTexts next_description_;

  // Each is for one generation, and one number of members within it.
  std::optional<runtime::LoadBalancer> balancer_;
  std::pair<int64_t, size_t> balanced_for_;
  std::tuple<int64_t, size_t, int64_t> announced_for_;  // With the plan's steps.

  runtime::OutputSites sites_{session_};
  int64_t step_ = 0;
  int64_t first_step_ = 0;
  Stopwatch clock_;  // Training time that is not yet in the history.
  bool someone_has_notice_ = false;
  bool has_loop_ = false;
  bool finished_ = false;
};

}  // namespace ddp::python
