// What a Trainer does differently when each rank has only a part of the state.

#include "worker/train/strategy_choice.h"
#include "worker/train/trainer.h"

namespace ddp {

// Rank 0 chooses, for the least memory that any rank has.
absl::StatusOr<Strategy> Trainer::AgreeOnStrategy() {
  DDP_ASSIGN_OR_RETURN(int64_t free, replica_.UsableBytes());
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> letters,
                       GatherLetters(*membership_, absl::StrCat(free)));
  for (const std::string& letter : letters) {
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> theirs, NumbersIn(letter, 1));
    free = std::min(free, theirs[0]);
  }
  StrategyChooser::Choice choice;
  if (leads()) {
    DDP_ASSIGN_OR_RETURN(choice,
                         StrategyChooser(device_, workload_, membership_->size, free).Choose());
  }
  strategy_reason_ = choice.reason;
  const auto& [kind, stages, by_memory] = choice.strategy;
  DDP_ASSIGN_OR_RETURN(const std::string verdict, membership_->Broadcast(absl::StrCat(
                                                      kind, " ", stages, " ", by_memory ? 1 : 0)));
  DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, NumbersIn(verdict, 3));
  return Strategy{static_cast<Strategy::Kind>(numbers[0]), static_cast<int>(numbers[1]),
                  numbers[2] != 0};
}

// A rank keeps its old pieces until it has all of its new ones, in case this is cut short.
absl::Status Trainer::CatchUpInPieces() {
  DDP_ASSIGN_OR_RETURN(const Strategy strategy, AgreeOnStrategy());
  DDP_RETURN_IF_ERROR(replica_.TakePlace(membership_->rank, membership_->size, strategy));
  const Layout& layout = replica_.layout();
  const auto start_over = [&] {
    if (steps() > 0) Adopt({replica_.InitialValues(workload_.state_size())});
    rollbacks_ = 0;
  };
  const auto restore = [&](int64_t furthest) -> absl::StatusOr<Standing> {
    checkpoints_.AwaitIdle();
    start_over();
    DDP_ASSIGN_OR_RETURN(const Standing restored, Restore());
    if (furthest > restored.steps) {
      journal_.Warn(absl::StrCat("no worker has a part of the state of step ", furthest,
                                 "; going back to step ", restored.steps));
    }
    return restored;
  };
  DDP_ASSIGN_OR_RETURN(
      const Reassembly agreed,
      AgreeOnPieces(*membership_, standing(), replica_.Has(), layout.Changing(), restore));
  if (agreed.handover.standing.steps == 0) {
    start_over();
    return replica_.PlaceValues();
  }
  std::vector<std::vector<Range>> needs(membership_->size);
  for (int rank = 0; rank < membership_->size; ++rank) needs[rank] = layout.OwnedBy(rank);
  Pieces own(needs[membership_->rank]);
  DDP_RETURN_IF_ERROR(replica_.Redistribute(agreed.has, needs, own));
  if (!agreed.handover.behind.empty()) DDP_RETURN_IF_ERROR(HandOver(agreed.handover, false));
  replica_.SetPieces(std::move(own));
  return replica_.PlaceValues();
}

absl::StatusOr<std::vector<float>> Trainer::GatherValues(int64_t count, bool everywhere) {
  const Layout& layout = replica_.layout();
  if (layout.is_whole()) return replica_.ReadValues(count);
  std::vector<std::vector<Range>> has(layout.ranks());
  std::vector<std::vector<Range>> needs(layout.ranks());
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    has[rank] = layout.OwnedBy(rank);
    if (everywhere || rank == 0) needs[rank] = Common(layout.Changing(), {{0, count}});
  }
  Pieces all(replica_.InitialValues(everywhere || leads() ? count : 0));
  DDP_RETURN_IF_ERROR(replica_.Redistribute(has, needs, all));
  return std::move(all).Release();
}

// An uneven share has more partial sums, for which a rank may have no room.
absl::Status Trainer::Rebalance(Balance& balance) {
  std::vector<int32_t> fits(membership_->size);
  DDP_ASSIGN_OR_RETURN(fits[membership_->rank], replica_.Fits(balance.costs()));
  DDP_RETURN_IF_ERROR(replica_.AllGather(std::as_writable_bytes(std::span(fits))));
  if (std::count(fits.begin(), fits.end(), 0) == 0) return replica_.Rebalance(balance.costs());
  balance.Freeze();
  return absl::OkStatus();
}

}  // namespace ddp
