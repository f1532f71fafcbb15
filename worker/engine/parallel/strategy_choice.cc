#include "worker/engine/parallel/strategy_choice.h"

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "worker/engine/parallel/stage_choice.h"

namespace ddp::engine {
namespace {

constexpr int kMaxWorkersToSuggest = 16;

Strategy::Kind KindOf(const v1::JobSpec& spec) {
  if (spec.strategy() == "data_parallel") return Strategy::kDataParallel;
  if (spec.strategy() == "model_parallel") return Strategy::kModelParallel;
  return spec.shard_optimizer() ? Strategy::kSharded : Strategy::kDdp;
}

}  // namespace

absl::StatusOr<int64_t> UsableBytes(Device& device, const v1::JobSpec& spec) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, device.FreeBytes());
  return std::min(free, ParseBytes(spec.memory_limit()).value_or(free));
}

absl::StatusOr<StrategyChooser::Choice> StrategyChooser::Measure(Strategy strategy) const {
  DDP_ASSIGN_OR_RETURN(ShardingPlan sharding,
                       ShardingPlan::Make(workload_, strategy, ranks_, micro_batch_));
  Choice choice = {sharding.strategy()};
  DDP_ASSIGN_OR_RETURN(choice.bytes,
                       StepPlanner(device_, workload_, std::move(sharding)).LeastBytes());
  return choice;
}

absl::StatusOr<StrategyChooser::Choice> StrategyChooser::Fit(Strategy::Kind kind) const {
  if (kind != Strategy::kModelParallel) return Measure({kind});
  const int asked = StagesAskedFor(workload_.spec);
  DDP_ASSIGN_OR_RETURN(const Choice quickest, Measure({kind, asked > 0 ? asked : ranks_}));
  if (quickest.bytes <= free_) return quickest;
  DDP_ASSIGN_OR_RETURN(const Choice smallest, Measure({kind, asked > 0 ? asked : ranks_, true}));
  return smallest.bytes < quickest.bytes ? smallest : quickest;
}

// Each one that comes later waits more, or has more to lose with a worker.
absl::StatusOr<StrategyChooser::Choice> StrategyChooser::ChooseFreely() const {
  DDP_ASSIGN_OR_RETURN(const Choice whole, Fit(Strategy::kDdp));
  Choice best = whole;
  const auto consider = [&](const absl::StatusOr<Choice>& other) {
    if (other.ok() && other->bytes < best.bytes) best = *other;
    return other.status();
  };
  if (best.bytes > free_) DDP_RETURN_IF_ERROR(consider(Fit(Strategy::kSharded)));
  for (int stages = 2; StagesAskedFor(workload_.spec) == 0 && stages < ranks_; ++stages) {
    if (best.bytes > free_ && ranks_ % stages == 0)
      DDP_RETURN_IF_ERROR(consider(Measure({Strategy::kModelParallel, stages})));
  }
  if (best.bytes > free_) DDP_RETURN_IF_ERROR(consider(Fit(Strategy::kModelParallel)));
  best.reason =
      absl::StrCat("ddp needs ", FormatBytes(whole.bytes), " of each worker's ", FormatBytes(free_),
                   best.strategy.kind == Strategy::kDdp
                       ? ", and has the least to lose with a worker"
                       : "; this is the simplest that fits, with " + FormatBytes(best.bytes));
  return best;
}

absl::StatusOr<StrategyChooser::Choice> StrategyChooser::Choose() const {
  const v1::JobSpec& spec = workload_.spec;
  if (const int asked = StagesAskedFor(spec), most = std::max(spec.workers().max(), ranks_);
      asked > most) {
    return BadInput("stages asks for ", asked, " stages, but the job has at most ",
                    Count(most, "worker"), ". Give it ", asked, " workers, or set stages: ", most,
                    ".");
  }
  // Wrong patterns should show now, and not once they are needed.
  if (spec.strategy() == "auto" && spec.stages_size() > 1)
    DDP_RETURN_IF_ERROR(Fit(Strategy::kModelParallel).status());
  DDP_ASSIGN_OR_RETURN(const Choice choice,
                       spec.strategy() == "auto" ? ChooseFreely() : Fit(KindOf(spec)));
  if (choice.bytes > free_) return OutOfMemory(choice.bytes);
  return choice;
}

// On these workers, or else on as few more as it takes. Empty if there is none.
std::string StrategyChooser::OtherStrategy() const {
  for (StrategyChooser other = *this; other.ranks_ <= std::max(ranks_, kMaxWorkersToSuggest);
       other.ranks_ += std::max(other.ranks_ / 4, 1)) {
    const absl::StatusOr<Choice> choice = other.ChooseFreely();
    if (!choice.ok() || choice->bytes > free_) continue;
    const Strategy& strategy = choice->strategy;
    return absl::StrCat(strategy.kind == Strategy::kSharded ? "strategy: ddp, shard_optimizer: true"
                                                            : "strategy: " + strategy.Name(),
                        strategy.stages > 1 ? absl::StrCat(", stages: ", strategy.stages) : "",
                        " on ", Count(other.ranks_, "worker"), " (", FormatBytes(choice->bytes),
                        " each)");
  }
  return "";
}

absl::Status StrategyChooser::OutOfMemory(int64_t needed) const {
  const v1::JobSpec& spec = workload_.spec;
  const std::string problem = absl::StrCat(
      "out of memory on ", device_.traits().description, ": the job needs ", Count(needed, "byte"),
      ", and ", WithCommas(free_),
      ParseBytes(spec.memory_limit()) == free_ ? " are its memory_limit. " : " are free. ");
  const std::string strategy = workload_.data.contains(Phase::kTrain) ? OtherStrategy() : "";
  StrategyChooser smaller = *this;
  while ((smaller.micro_batch_ /= 2) * kMaxMicroBatches >= spec.global_batch()) {
    DDP_ASSIGN_OR_RETURN(const Choice choice, spec.strategy() == "auto"
                                                  ? smaller.ChooseFreely()
                                                  : smaller.Fit(KindOf(spec)));
    if (choice.bytes > free_) continue;
    return BadInput(problem, "It fits with micro_batch: ", smaller.micro_batch_,
                    strategy.empty() ? "." : ", or with its math unchanged with " + strategy + ".");
  }
  if (!strategy.empty())
    return BadInput(problem, "No micro_batch fits, but the job does with ", strategy, ".");
  smaller.micro_batch_ = micro_batch_;
  smaller.ranks_ =
      workload_.data.contains(Phase::kTrain) ? std::max(ranks_, kMaxWorkersToSuggest) : 1;
  DDP_ASSIGN_OR_RETURN(const Choice least,
                       smaller.ranks_ > 1 ? smaller.ChooseFreely() : smaller.Fit(Strategy::kDdp));
  return BadInput(
      problem, "No micro_batch fits, and no strategy: the least is ", FormatBytes(least.bytes),
      " a worker, with ", least.strategy.Name(), " on ",
      Count(least.strategy.stages > 1 ? least.strategy.stages : smaller.ranks_, "worker"),
      ". Use a smaller model or larger devices.");
}

}  // namespace ddp::engine
