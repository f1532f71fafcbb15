#pragma once

#include <map>

#include "coordinator/core/job_record.h"
#include "coordinator/core/placement.h"

namespace ddp::coordinator {

// A worker that has one of a job's trainers.
struct Member {
  const std::string& name() const { return info->hello.name(); }
  // With its rank and host, for people.
  std::string Describe() const;

  const WorkerInfo* info = nullptr;
  bool ready = false;
  bool has_state = false;
  bool leaving = false;
  bool saving = false;
  bool may_refuse = false;
  bool has_refused = false;  // Other jobs must then do without it.
  bool hands_over = false;   // It is leaving, and keeps its rank until its shards are safe.
  // Its script is dying, and the others go on without waiting for that. This is what it was then.
  std::optional<std::string> died_as;
  bool done = false;                 // Its command, in the present generation.
  std::optional<int> rank;           // In the present generation.
  std::optional<v1::Stacks> stacks;  // Its answer to the latest question.
};

// Whether no rank has all of the state.
bool IsSharded(const v1::Job& job);

// A job's members, and the generations in which it gives them ranks.
class Rendezvous {
 public:
  using Members = std::map<ConnectionId, Member>;

  explicit Rendezvous(Seconds heartbeat_timeout) : heartbeat_timeout_(heartbeat_timeout) {}

  // Change `ready`, `leaving` and `rank` only through this class.
  Members& members() { return members_; }
  const Members& members() const { return members_; }
  // Without those that are on their way out.
  int size() const { return static_cast<int>(members_.size()) - leaving_; }
  // Null if the present generation has no such rank. It must not be broken.
  Member* WithRank(int rank);
  bool AreAllRanksDone() const;

  Member& Enrol(const WorkerInfo& info);
  void MarkReady(Member& member);
  void MarkLeaving(Member& member);
  void MarkStaying(Member& member);
  void MarkDying(Member& member);
  void Remove(ConnectionId connection);

  bool has_generation() const { return !ranks_.empty(); }
  // A broken generation cannot go on, and the next Regroup ends it.
  bool is_broken() const { return broken_; }
  void Break() { broken_ = true; }
  // As after the coordinator's restart: a command whose ranks all return just goes on.
  void ForgetRanks() { ranks_.clear(); }

  // A rank has lost a peer. Only a generation's first such report is kept.
  struct Stall {
    Seconds since = 0;
    std::string symptom;
  };
  void NoteStall(Stall stall) { stall_ = stall_.value_or(std::move(stall)); }
  const std::optional<Stall>& stall() const { return stall_; }

  // Issues the next generation if one is due, or has the members wait if too few are ready. With
  // `awaits_loaders` it waits for those that are loading. An error should end the job.
  absl::Status Regroup(JobRecord& record, bool awaits_loaders, EventContext& context);

 private:
  void RejoinRanks(const v1::Job& job);
  void Issue(const std::vector<const WorkerInfo*>& workers, JobRecord& record,
             EventContext& context);

  Seconds heartbeat_timeout_;
  Members members_;
  int leaving_ = 0;
  int loading_ = 0;
  std::vector<ConnectionId> ranks_;
  bool broken_ = false;
  std::optional<Stall> stall_;
  // Rank 0 stays where it was if it can, because the output may be on its host's own disk.
  std::string writer_name_;
  // The latest generation's, in the order of its ranks. Later ones may have copies of checkpoints.
  std::vector<std::string> hosts_;
};

}  // namespace ddp::coordinator
