#include "worker/runtime/elastic/lockstep.h"

#include <algorithm>

#include "worker/runtime/comm/whereabouts.h"
#include "worker/runtime/elastic/consistency.h"

namespace ddp::runtime {

absl::StatusOr<SavedState> Lockstep::Enter(const Snapshot& snapshot) {
  snapshot_ = &snapshot;
  while (!entered_) {
    first_state_.reset();
    absl::Status status = Regroup().status();
    if (status.ok()) status = TakeInJoiners();
    entered_ = status.ok();
    DDP_RETURN_IF_ERROR(StallIfLost(status));
  }
  return std::exchange(first_state_, std::nullopt).value_or(SavedState());
}

void Lockstep::BeginNextJob() {
  version_.set_rollbacks(version_.rollbacks() + 1);
  BeginStep(0);
}

absl::StatusOr<SavedState> Lockstep::EnterNextJob(const Snapshot& snapshot,
                                                  const NamedTexts& description) {
  snapshot_ = &snapshot;
  const auto attempt = [&]() -> absl::Status {
    first_state_.reset();
    v1::RankReport own;
    *own.mutable_digests() = description;
    DDP_ASSIGN_OR_RETURN(const auto reports, AllGather("a new ddpctl.Job", std::move(own)));
    const std::vector<int> ranks = Ranks();
    for (size_t at = 1; at < ranks.size(); ++at) {
      DDP_RETURN_IF_ERROR(
          CheckSameDescription(ranks[0], reports[0].digests(), ranks[at], reports[at].digests()));
    }
    return session_.ShareFirstState(*this);
  };
  DDP_RETURN_IF_ERROR(Commit(attempt));
  return std::exchange(first_state_, std::nullopt).value_or(SavedState());
}

bool Lockstep::will_admit() const {
  // Some ranks may have passed an earlier gap between steps before they learned of the joiners.
  const bool all_know =
      plan_.version && last_commit_ && OrderOf(*last_commit_) >= OrderOf(*plan_.version);
  return has_joiners() && session_.is_connected() && all_know;
}

absl::Status Lockstep::Admit(const Snapshot& snapshot) {
  if (!will_admit()) return absl::OkStatus();
  snapshot_ = &snapshot;
  return StallIfLost(TakeInJoiners());
}

absl::Status Lockstep::TakeInJoiners() {
  DDP_RETURN_IF_ERROR(session_.HandOver(plan_, *this));
  plan_ = {};
  return absl::OkStatus();
}

void Lockstep::BeginStep(int64_t step) {
  version_.set_step(step);
  version_.set_phase(0);
}

absl::Status Lockstep::Commit(const std::function<absl::Status()>& attempt) {
  if (alone_) return attempt();
  holds_result_ = false;
  const auto try_once = [&]() -> absl::Status {
    if (!leaving_ && (!session_.is_connected() || session_.over().stop_requested())) {
      DDP_ASSIGN_OR_RETURN(const bool committed, Regroup());
      if (committed) return absl::OkStatus();
    }
    holds_result_ = false;
    DDP_RETURN_IF_ERROR(attempt());
    holds_result_ = true;
    return AllGather("a barrier", {}).status();
  };
  for (absl::Status status; !(status = try_once()).ok();) DDP_RETURN_IF_ERROR(StallIfLost(status));
  holds_result_ = false;
  NoteProgress();
  last_commit_ = version_;
  version_.set_phase(version_.phase() + 1);
  return absl::OkStatus();
}

bool Lockstep::RefusesToLeave() {
  leaving_ = !session_.RefusesToLeave(
      session_.settings().output.empty()
          ? BadInput("the job has no output to keep a checkpoint in, so it will start over")
          : session_.checkpoints().Outcome());
  return !leaving_;
}

absl::Status Lockstep::CheckGeneration() const {
  NoteProgress();
  const bool has_peers = !alone_ && session_.members().size() > 1;
  return has_peers && session_.over().stop_requested() ? GenerationOver() : absl::OkStatus();
}

absl::StatusOr<std::vector<v1::RankReport>> Lockstep::AllGather(absl::string_view activity,
                                                                v1::RankReport own) {
  if (alone_) return std::vector{std::move(own)};
  own.set_activity(absl::StrCat(activity, " at step ", version_.step()));
  DDP_ASSIGN_OR_RETURN(std::vector<v1::RankReport> reports, session_.AllGather(std::move(own)));
  DDP_RETURN_IF_ERROR(CheckSameActivity(session_.members(), reports));
  return reports;
}

absl::StatusOr<bool> Lockstep::Regroup() {
  plan_ = {};
  if (const std::optional<v1::Stop> stop = session_.AwaitGeneration()) {
    if (!entered_ || (stop->generation() == 0 && !session_.leads())) return absl::CancelledError();
    session_.GoOnAlone(stop->generation());
    leaving_ = true;
    return false;
  }
  DDP_ASSIGN_OR_RETURN(plan_, session_.Join(*this));
  if (std::ranges::count(plan_.stranded, session_.rank()) > 0)
    return absl::AbortedError("its script fell behind the others, and must start again");
  return entered_ && plan_.version && OrderOf(version_) != OrderOf(*plan_.version);
}

absl::Status Lockstep::StallIfLost(const absl::Status& status) {
  if (!IsPeerLost(status)) return status;
  if (leaving_) return absl::CancelledError();  // No generation will follow.
  session_.Stall(status);
  return absl::OkStatus();
}

v1::StateOffer Lockstep::Offer() const {
  v1::StateOffer offer;
  if (entered_ || first_state_) *offer.mutable_version() = version_;
  if (last_commit_) *offer.mutable_last_commit() = *last_commit_;
  offer.set_holds_result(holds_result_);
  *offer.mutable_description() = description_;
  return offer;
}

// Rank 0's first state is everyone's. For a later job, only the leading rank gets here.
absl::Status Lockstep::Restart(const SavedState* checkpoint) {
  if (!entered_ && session_.rank() != 0) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(first_state_, checkpoint != nullptr ? *checkpoint : (*snapshot_)());
  return absl::OkStatus();
}

absl::StatusOr<SavedState> Lockstep::SaveReplicated() {
  if (first_state_) return *first_state_;
  return (*snapshot_)();
}

// A peer may still await the barrier that the sender had passed, and the sender may be lost next.
absl::Status Lockstep::Adopt(Delivery delivery) {
  if (delivery.replicated) {
    first_state_ = std::move(delivery.replicated);
    last_commit_ = std::move(delivery.last_commit);
  }
  return absl::OkStatus();
}

}  // namespace ddp::runtime
