// What a Trainer does differently when each rank has only a part of the state.

#include "worker/engine/parallel/strategy_choice.h"
#include "worker/engine/train/trainer.h"

namespace ddp::engine {

// Rank 0 chooses, for the least memory that any rank has.
absl::StatusOr<Strategy> Trainer::AgreeOnStrategy() {
  DDP_ASSIGN_OR_RETURN(int64_t free, executor_.UsableBytes());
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
  DDP_RETURN_IF_ERROR(executor_.TakePlace(membership_->rank, membership_->size, strategy));
  const ShardingPlan& sharding = executor_.sharding();
  const auto start_over = [&] {
    if (steps() > 0) Adopt({executor_.InitialValues(workload_.state_size())});
    rollbacks_ = 0;
  };
  const auto restore = [&](int64_t furthest) -> absl::StatusOr<StateVersion> {
    checkpoints_.AwaitIdle();
    start_over();
    DDP_ASSIGN_OR_RETURN(const StateVersion restored, Restore());
    if (furthest > restored.steps) {
      recorder_.Warn(absl::StrCat("no worker has a part of the state of step ", furthest,
                                  "; going back to step ", restored.steps));
    }
    return restored;
  };
  DDP_ASSIGN_OR_RETURN(
      const Reassembly agreed,
      AgreeOnPieces(*membership_, standing(), executor_.Has(), sharding.Changing(), restore));
  if (agreed.handover.standing.steps == 0) {
    start_over();
    return executor_.PlaceValues();
  }
  std::vector<std::vector<Range>> needs(membership_->size);
  for (int rank = 0; rank < membership_->size; ++rank) needs[rank] = sharding.OwnedBy(rank);
  StateShard own(needs[membership_->rank]);
  DDP_RETURN_IF_ERROR(executor_.Redistribute(agreed.has, needs, own));
  if (!agreed.handover.behind.empty()) DDP_RETURN_IF_ERROR(HandOver(agreed.handover, false));
  executor_.SetPieces(std::move(own));
  return executor_.PlaceValues();
}

absl::StatusOr<std::vector<float>> Trainer::GatherValues(int64_t count, bool everywhere) {
  const ShardingPlan& sharding = executor_.sharding();
  if (sharding.is_whole()) return executor_.ReadValues(count);
  std::vector<std::vector<Range>> has(sharding.ranks());
  std::vector<std::vector<Range>> needs(sharding.ranks());
  for (int rank = 0; rank < sharding.ranks(); ++rank) {
    has[rank] = sharding.OwnedBy(rank);
    if (everywhere || rank == 0) needs[rank] = Common(sharding.Changing(), {{0, count}});
  }
  StateShard all(executor_.InitialValues(everywhere || leads() ? count : 0));
  DDP_RETURN_IF_ERROR(executor_.Redistribute(has, needs, all));
  return std::move(all).Release();
}

// An uneven share has more partial sums, for which a rank may have no room.
absl::Status Trainer::Rebalance(Balance& balance) {
  std::vector<int32_t> fits(membership_->size);
  DDP_ASSIGN_OR_RETURN(fits[membership_->rank], executor_.Fits(balance.costs()));
  DDP_RETURN_IF_ERROR(executor_.AllGather(std::as_writable_bytes(std::span(fits))));
  if (std::count(fits.begin(), fits.end(), 0) == 0) return executor_.Rebalance(balance.costs());
  balance.Freeze();
  return absl::OkStatus();
}

}  // namespace ddp::engine
