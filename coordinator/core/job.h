#pragma once

#include <set>

#include "common/job/taken_gpus.h"
#include "coordinator/core/rendezvous.h"
#include "coordinator/core/restart_policy.h"
#include "coordinator/core/stall_watch.h"

namespace ddp::coordinator {

// One job's life. It answers what its trainers and its owner do, and decides its outcome. The
// Cluster chooses which workers it gets, and calls Reconcile after each batch of changes.
class Job {
 public:
  // A new job, or one from the database. The latter waits a heartbeat timeout for its workers.
  Job(v1::StoredJob stored, Seconds now, Seconds heartbeat_timeout);

  JobRecord& record() { return record_; }
  const JobRecord& record() const { return record_; }
  const v1::Job& job() const { return record_.job(); }
  const v1::StoredJob& stored() const { return record_.stored(); }

  // Whether it is neither over nor paused.
  bool active() const { return stored().outcome() == v1::Job::unknown && !stored().paused(); }
  bool awaits_its_workers() const { return !expected_.empty(); }
  bool has_begun() const { return job().has_start_time(); }
  int min_workers() const { return job().spec().workers().min(); }
  int max_workers() const {
    return std::max(job().spec().workers().max(), restarts_.needs_a_judge() ? 3 : 0);
  }
  // Its workers, without those that are on their way out.
  int size() const { return rendezvous_.size(); }
  bool IsLeaving(ConnectionId connection) const { return members().at(connection).leaving; }
  bool HasLeavers() const { return size() < std::ssize(members()); }
  bool HasRefused(ConnectionId connection) const { return members().at(connection).has_refused; }

  // These are in job_fit.cc.
  bool CouldMigrateTo(const v1::Hello& hello) const;
  // The host of which it needs a worker before any other, or "".
  std::string MissingHost() const;
  // Whether that worker could start a trainer for it.
  bool Accepts(const WorkerInfo& info) const;
  // Names a worker whose fingerprint keeps it from the job, and says why. Otherwise empty.
  std::string WhyUnlike(const v1::Hello& hello) const;
  // Logs that, once.
  void NoteIfUnlike(const v1::Hello& hello, EventContext& context);
  // For `waiting_for`: what keeps that worker from it, and what to do. Often empty.
  std::string WhyNot(const v1::Hello& hello) const;

  // Those of the workers that stay.
  TakenGpus Gpus() const;

  void Add(WorkerInfo& info, EventContext& context);
  // Takes a returning worker's trainer back, if it is of use. Returns whether it did.
  bool Adopt(const WorkerInfo& info, bool usable, EventContext& context);

  // These are in job_leaving.cc. Without `force`, a worker stays if it cannot save its state.
  // A clean leave at a step's end, with a checkpoint if nobody else has the state.
  void Dismiss(ConnectionId connection, bool force, EventContext& context);
  void ShrinkTo(int workers, bool force, EventContext& context);
  // An error if a change of its workers is sure to lose its work.
  absl::Status CheckCanRegroup() const;
  void Scale(const v1::WorkerRange& workers, bool force, EventContext& context);
  void SetPaused(bool paused, bool force, EventContext& context);
  void Migrate(bool force, EventContext& context);

  // These are in job_stalls.cc.
  void AskWhere(EventContext& context);
  bool HasAllStacks() const;
  v1::GetStacksResponse Stacks() const;
  // The coordinator has been suspended, so the silence was its own.
  void OnWake(Seconds now) { watch_.Restart(now); }

  // Returns the workers that it proves faulty.
  std::vector<ConnectionId> OnEvent(ConnectionId connection, const v1::TrainerEvent& event,
                                    EventContext& context);
  void OnLost(ConnectionId connection, const std::string& how, EventContext& context);
  // Its stream has ended, but the worker is likely to return at once with its trainer.
  void OnDetached(ConnectionId connection, const std::string& how, EventContext& context);
  // Returns whether it can now use workers that it could not.
  bool OnTick(EventContext& context);
  // The cluster has too few workers for it. That ends it if its own failures are why.
  void OnShortage(const std::string& waiting_for, bool for_good, EventContext& context);

  void Cancel(EventContext& context, bool interrupt = false) {
    interrupted_ = interrupt;
    Decide(v1::Job::cancelled, "", context);
  }

  // Issues the next generation if one is due, and has the job stored if it changed.
  void Reconcile(EventContext& context);

 private:
  const Rendezvous::Members& members() const { return rendezvous_.members(); }
  bool IsCommand() const { return !job().spec().command().empty(); }
  bool Suits(const v1::Hello& hello) const;
  bool ComputesAlike(const v1::Device& device) const;
  Member& Enrol(const WorkerInfo& info);
  void Remove(ConnectionId connection);

  void OnReady(Member& member, const std::string& digest, EventContext& context);
  void OnCommandEvent(Member& member, const v1::TrainerEvent& event, EventContext& context);
  void OnRankEvent(const Member& member, const v1::TrainerEvent& event, EventContext& context);
  void OnExit(ConnectionId connection, const v1::TrainerExit& exit, EventContext& context);
  std::vector<ConnectionId> OnDispute(const v1::Dispute& dispute, EventContext& context);
  void OnCrash(const Member& member, const v1::TrainerExit& exit, EventContext& context);
  void OnSpoiledState(const std::string& cause, EventContext& context);
  void CheckFilesArrived(EventContext& context);

  void OnRefusal(Member& member, const std::string& why, EventContext& context);
  void KeepCheckpoint(const Member& member, const v1::TrainerExit& exit);
  void OnMissingCheckpoint(const Member& member, EventContext& context);

  void OnProgress(EventContext& context);
  void WatchProgress(EventContext& context);
  void OnStall(EventContext& context);
  // Returns whether the generation's trouble is a cut, and so in hand.
  bool HandleCuts(EventContext& context);

  void OnSetback(const std::string& what, EventContext& context);
  void RestartAll(const std::string& cause, EventContext& context);
  void Bar(const Member& member, const std::string& cause, EventContext& context);

  void Fail(const std::string& error, EventContext& context) {
    Decide(v1::Job::failed, error, context);
  }
  void Decide(v1::Job::State outcome, const std::string& error, EventContext& context);

  JobRecord record_;
  Rendezvous rendezvous_;
  RestartPolicy restarts_;
  StallWatch watch_;
  int64_t watched_generation_ = 0;
  const Seconds heartbeat_timeout_;
  bool interrupted_ = false;
  std::optional<v1::WorkerRange> range_before_scaling_;
  bool needs_its_host_ = false;  // No other sees its checkpoint.
  std::string spoiled_by_;

  struct Cuts {
    int64_t generation = 0;
    Seconds since = 0;
    std::map<int, int> mentions;  // By rank.
  } cuts_;
  struct CutOffHost {
    Seconds until = 0;  // 0 once it is over.
    Seconds penalty = 0;
  };
  std::map<std::string, CutOffHost> cut_off_;  // By host id.
  std::set<std::string> refusals_;
  std::set<std::string>
      expected_;  // Workers that had its trainers before the coordinator's restart.
  Seconds expected_until_ = 0;
};

}  // namespace ddp::coordinator
