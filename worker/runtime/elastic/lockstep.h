#pragma once

#include "worker/runtime/elastic/session.h"

namespace ddp::runtime {

// Keeps ranks together that run the user's code, which cannot be rewound. Each thing that they do
// together ends with a barrier. A rank that loses a peer either does that thing again with the
// others, or finds that one of them has passed the barrier. Then every rank had finished its work,
// so the result that this one holds is right.
//
// Two errors mean that the process should end: Cancelled if it was told to, and Aborted if it must
// start again.
class Lockstep : private TrainState {
 public:
  using Snapshot = std::function<absl::StatusOr<SavedState>()>;

  // The session has CommitRule::kBarrier. `description` must be equal on all ranks.
  Lockstep(ElasticSession& session, NamedTexts description)
      : session_(session), description_(std::move(description)) {}

  // Returns the state to begin from: the running job's, a checkpoint, or rank 0's `snapshot`.
  absl::StatusOr<SavedState> Enter(const Snapshot& snapshot);
  // A script's jobs follow one another. A rank that has entered a later one than its own is behind,
  // and has that one's state already. The others call EnterNextJob, which is as Enter.
  void BeginNextJob();
  absl::StatusOr<SavedState> EnterNextJob(const Snapshot& snapshot, const NamedTexts& description);
  bool is_behind() const {
    return last_commit_ && last_commit_->rollbacks() > version_.rollbacks();
  }
  // Between two steps, hands the state to the ranks that wait in Enter.
  absl::Status Admit(const Snapshot& snapshot);
  bool will_admit() const;
  void BeginStep(int64_t step);

  // Calls `attempt` on every rank, as often as it takes for all to get through it.
  absl::Status Commit(const std::function<absl::Status()>& attempt);
  // These two are for use within an attempt. The first gives it up if it is in vain.
  absl::Status CheckGeneration() const;
  absl::StatusOr<std::vector<v1::RankReport>> AllGather(absl::string_view activity,
                                                        v1::RankReport own);

  // A rank that is alone does all of the work itself, and nobody waits for it.
  void set_alone(bool alone) { alone_ = alone; }
  bool is_alone() const { return alone_; }
  // Those that share the work.
  std::vector<int> Ranks() const {
    return alone_ ? std::vector{session_.rank()} : session_.members();
  }
  bool has_entered() const { return entered_; }
  bool has_joiners() const { return !plan_.receivers.empty(); }
  // Whether it was told to write a checkpoint and stop.
  bool is_leaving() const { return leaving_; }
  // As ElasticSession::RefusesToLeave, after that checkpoint.
  bool RefusesToLeave();

 private:
  v1::StateOffer Offer() const override;
  absl::Status Restart(const SavedState* checkpoint) override;
  absl::StatusOr<SavedState> SaveReplicated() override;
  absl::Status Adopt(Delivery delivery) override;

  // Returns whether the result that this rank holds has been committed.
  absl::StatusOr<bool> Regroup();
  absl::Status TakeInJoiners();
  // Passes other errors on.
  absl::Status StallIfLost(const absl::Status& status);

  ElasticSession& session_;
  const NamedTexts description_;
  const Snapshot* snapshot_ = nullptr;  // During Enter and Admit.
  std::optional<SavedState> first_state_;
  RecoveryPlan plan_;
  v1::StateVersion version_;
  std::optional<v1::StateVersion> last_commit_;
  bool entered_ = false;
  bool alone_ = false;
  bool leaving_ = false;
  bool holds_result_ = false;
};

}  // namespace ddp::runtime
