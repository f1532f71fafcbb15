#pragma once

#include <set>

#include "common/job/taken_gpus.h"
#include "coordinator/core/rendezvous.h"
#include "coordinator/core/restart_policy.h"

namespace ddp::coordinator {

// One job's life. It answers what its trainers and its owner do, and decides its outcome. The
// Cluster chooses which workers it gets, and calls Reconcile after each batch of changes.
class Job {
 public:
  // A new job, or one from the database. The latter waits until `deadline` for its workers.
  Job(v1::StoredJob stored, Seconds deadline);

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
  // Whether that worker could start a trainer for it.
  bool Accepts(const WorkerInfo& info) const;
  // Names a worker whose fingerprint keeps it from the job, and says why. Otherwise empty.
  std::string WhyUnlike(const v1::Hello& hello) const;
  // Logs that, once.
  void NoteIfUnlike(const v1::Hello& hello, EventContext& context);
  // Those of the workers that stay.
  TakenGpus Gpus() const;

  void Add(WorkerInfo& info, EventContext& context);
  // Takes a returning worker's trainer back, if it is of use. Returns whether it did.
  bool Adopt(const WorkerInfo& info, bool usable, EventContext& context);
  // A clean leave at a step's end, with a checkpoint if nobody else has the state.
  void Dismiss(ConnectionId connection, EventContext& context);
  void ShrinkTo(int workers, EventContext& context);

  // Returns the workers that it proves faulty.
  std::vector<ConnectionId> OnEvent(ConnectionId connection, const v1::TrainerEvent& event,
                                    EventContext& context);
  void OnLost(ConnectionId connection, const std::string& how, EventContext& context);
  void OnTick(EventContext& context);
  // The cluster has too few workers for it. That ends it if its own failures are why.
  void OnShortage(const std::string& waiting_for, bool for_good, EventContext& context);

  void Scale(const v1::WorkerRange& workers, EventContext& context);
  void SetPaused(bool paused, EventContext& context);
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
  bool interrupted_ = false;
  std::set<std::string> refusals_;
  std::set<std::string>
      expected_;  // Workers that had its trainers before the coordinator's restart.
  Seconds expected_until_ = 0;
};

}  // namespace ddp::coordinator
