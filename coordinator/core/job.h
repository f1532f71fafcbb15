#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/job/taken_gpus.h"
#include "coordinator/core/history.h"
#include "coordinator/core/placement.h"
#include "ddp/v1/job_service.pb.h"
#include "ddp/v1/stored.pb.h"

namespace ddp::coordinator {

// One job's life: its trainers, their generations, and its outcome. The Cluster decides which
// workers it gets, and calls Reconcile after each batch of changes.
class JobRun {
 public:
  // A new job, or one from the database. The latter waits until `deadline` for its workers.
  JobRun(v1::StoredJob stored, std::string folder, Seconds deadline);

  const v1::Job& job() const { return stored_.job(); }
  const v1::StoredJob& stored() const { return stored_; }
  // Rises with every change that a watcher should see.
  int64_t revision() const { return revision_; }
  const JobHistory& history() const { return history_; }

  // Once its watchers have had time to read it, a finished job leaves its history to the database.
  void ArchiveIfOld(Seconds now);
  bool archived() const { return archived_; }
  int64_t folder_bytes() const { return std::ssize(folder_); }

  // Whether it is neither over nor paused.
  bool active() const { return stored_.outcome() == v1::Job::unknown && !stored_.paused(); }
  bool awaits_its_workers() const { return !expected_.empty(); }
  bool has_begun() const { return job().has_start_time(); }
  int least_workers() const { return job().spec().workers().min(); }
  // It takes a third worker to settle a dispute between two.
  int most_workers() const { return std::max(job().spec().workers().max(), disputed_ ? 3 : 0); }
  // Its workers, without those that are on their way out.
  int size() const { return static_cast<int>(members_.size()) - leaving_; }
  bool IsLeaving(ConnectionId connection) const { return members_.at(connection).leaving; }
  bool Accepts(const WorkerInfo& info) const;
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

  void Scale(const v1::WorkerRange& workers, EventContext& context);
  void SetPaused(bool paused, EventContext& context);
  void Fail(const std::string& error, EventContext& context) {
    Decide(v1::Job::failed, error, context);
  }
  void Cancel(EventContext& context) {
    Decide(v1::Job::cancelled, "the job was cancelled", context);
  }
  // The cluster has too few workers for it. That ends it if its own failures are why.
  void OnShortage(const std::string& waiting_for, bool for_good, EventContext& context);

  // Issues the next generation if one is due, and has the job stored if it changed.
  void Reconcile(EventContext& context);

  void Log(std::optional<int> rank, const std::string& text, EventContext& context,
           bool standard_error = false);

 private:
  struct Member {
    const WorkerInfo* info = nullptr;
    bool ready = false;
    bool has_state = false;
    bool leaving = false;
    bool saving = false;
    bool done = false;        // Its command, in the present generation.
    std::optional<int> rank;  // In the present generation.
  };

  Member& Enrol(const WorkerInfo& info);
  void Remove(ConnectionId connection);
  void OnReady(Member& member, const std::string& digest, EventContext& context);
  void OnExit(ConnectionId connection, const v1::TrainerExit& exit, EventContext& context);
  void OnProgress(const v1::Progress& progress, EventContext& context);
  std::vector<ConnectionId> OnDispute(const v1::Dispute& dispute, EventContext& context);
  // The generation ended although nobody died.
  void OnSetback(const std::string& what, EventContext& context);
  void Bar(const Member& member, const std::string& cause, EventContext& context);

  // These are in job_commands.cc.
  // Whether it is a command that knows nothing of us, and must start over in each generation.
  bool RestartsAll() const { return !job().spec().command().empty() && !job().attached(); }
  int MostRestarts() const;
  void OnCommandEvent(Member& member, const v1::TrainerEvent& event, EventContext& context);
  void RestartAll(const std::string& cause, EventContext& context);
  void RejoinRanks();

  void Regroup(EventContext& context);
  void Issue(const std::vector<const WorkerInfo*>& workers, EventContext& context);
  void Decide(v1::Job::State outcome, const std::string& error, EventContext& context);
  void SetState(v1::Job::State state, EventContext& context);
  static std::string Who(const Member& member);
  // Logs it, and puts it on the job's timeline.
  void Announce(v1::Event::Kind kind, const Member* member, const std::string& text,
                EventContext& context);
  void Changed(EventContext& context, bool store);

  v1::Job& mutable_job() { return *stored_.mutable_job(); }

  v1::StoredJob stored_;
  std::string folder_;  // A serialised ShippedFolder.
  int64_t revision_ = 0;
  bool unstored_ = true;
  Seconds stored_at_ = 0;
  JobHistory history_;
  bool archived_ = false;

  std::map<ConnectionId, Member> members_;
  int leaving_ = 0;
  int loading_ = 0;
  std::vector<ConnectionId> ranks_;  // Of the present generation.
  bool broken_ = false;              // It cannot go on.
  std::optional<Seconds> stalled_since_;
  std::string last_symptom_;
  int64_t trained_in_ = 0;  // The latest generation that finished a step.
  // Rank 0 stays where it was if it can, because the output may be on its host's own disk.
  std::string writer_name_;
  std::string writer_host_;
  std::set<std::string> expected_;  // Workers that had its trainers before a restart.
  Seconds expected_until_ = 0;
  bool disputed_ = false;
  int disputes_ = 0;  // That named nobody.
  int restarts_ = 0;  // Of a rigid command.

  // Since the job last got further.
  int64_t furthest_step_ = 0;
  std::map<std::string, int> crashes_;
  int setbacks_ = 0;
  std::string first_cause_;
  // Workers that it has given up on, and why it did so first.
  std::set<std::string> barred_;
  std::string barred_for_;
};

}  // namespace ddp::coordinator
