#include "worker/engine/parallel/step_planner.h"

namespace ddp::engine {
namespace {

// The backward pass completes the sums from their end, so that is where the first bucket lies.
std::vector<Range> CutIntoBuckets(const Model& model, int64_t sums_size) {
  // Smaller ones would cost more in launches than their overlap saves.
  constexpr int64_t kSmallest = 1 << 16;
  constexpr int64_t kMaxBuckets = 8;
  std::vector<Range> buckets;
  int64_t end = sums_size;
  for (auto next = model.parameters().rbegin(); next != model.parameters().rend(); ++next) {
    if (!next->frozen && next->offset > 0 &&
        end - next->offset >= std::max(kSmallest, sums_size / kMaxBuckets))
      buckets.push_back({next->offset, std::exchange(end, next->offset)});
  }
  buckets.push_back({0, end});
  return buckets;
}

}  // namespace

int64_t StepPlanner::BytesFor(const Passes& passes) {
  Address end;
  for (const auto& [key, pass] : passes) end = std::max(end, pass.list.end);
  return end.bytes;
}

absl::StatusOr<StepPlanner::Passes> StepPlanner::Plan(int rank, const std::vector<double>& costs,
                                                      int streams, bool packs_weights) {
  Passes passes;
  for (const auto& [phase, data] : workload_.data) {
    for (const int64_t batch : workload_.BatchSizes(phase)) {
      StepRecipe recipe = sharding_.RecipeFor(rank, phase, batch, costs);
      recipe.streams = streams;
      if (!hosts_.empty()) {
        const auto first = hosts_.begin() + recipe.first_rank;
        recipe.hosts.assign(first, first + std::ssize(recipe.shares));
      }
      recipe.sum_window = device_.traits().sum_window;
      recipe.adds_to_siblings = device_.traits().adds_to_siblings;
      recipe.packs_weights = packs_weights;
      if (workload_.spec.reduction() == "fast")
        recipe.reduction = device_.traits().has_all_reduce && sharding_.is_whole()
                               ? Reduction::kAllReduce
                               : Reduction::kRankSums;
      Pass& pass = passes[Key(phase, batch)];
      DDP_ASSIGN_OR_RETURN(pass, PlanPass(rank, phase, std::move(recipe)));
      pass.list.allows_takeovers = phase == Phase::kTrain && sharding_.is_whole();
    }
  }
  if (workload_.spec.verify() > 0 && workload_.data.contains(Phase::kTrain) &&
      sharding_.is_whole()) {
    const int64_t size = std::min(sharding_.micro_batch(), workload_.train().size());
    DDP_ASSIGN_OR_RETURN(
        passes[kAudit], PlanPass(rank, Phase::kTrain, {.split = {size, size}, .shares = {{0, 1}}}));
  }
  return passes;
}

absl::StatusOr<StepPlanner::Passes> StepPlanner::PlanWithin(int64_t bytes, int rank,
                                                            const std::vector<double>& costs,
                                                            int streams) {
  DDP_ASSIGN_OR_RETURN(Passes fastest, Plan(rank, costs, streams, /*packs_weights=*/true));
  if (BytesFor(fastest) <= bytes) return fastest;
  for (;; streams /= 2) {
    DDP_ASSIGN_OR_RETURN(Passes passes, Plan(rank, costs, streams));
    if (BytesFor(passes) <= bytes || streams == 1) return passes;
  }
}

absl::StatusOr<int64_t> StepPlanner::LeastBytes() {
  constexpr int kReplicasToTry = 8;  // Further ones differ by a buffer at most.
  const std::vector<double> even(sharding_.ranks(), 1);
  int64_t most = 0;
  for (int rank = 0; rank < sharding_.ranks(); ++rank) {
    if (rank % sharding_.replicas() >= kReplicasToTry) continue;
    DDP_ASSIGN_OR_RETURN(const Passes passes, Plan(rank, even, 1));
    most = std::max(most, BytesFor(passes));
  }
  return most;
}

absl::StatusOr<StepPlanner::Pass> StepPlanner::PlanPass(int rank, Phase phase, StepRecipe recipe) {
  const RankShard& shard = sharding_.ShardOf(rank);
  recipe.scratch = shard.end.address();
  int64_t sums_size = kStatsSize + (phase == Phase::kTrain ? shard.gradient_size : 0);
  const Range share = recipe.own_share();
  for (int64_t number = share.first; number < share.end; ++number) {
    const int64_t samples = recipe.split.SamplesOf(number).size();
    Compiled& compiled = programs_[{sharding_.StageOf(rank), phase, samples}];
    if (compiled.program == nullptr) {
      DDP_ASSIGN_OR_RETURN(const auto cut, sharding_.GraphFor(rank, phase, samples));
      DDP_ASSIGN_OR_RETURN(compiled.program, device_.Compile(cut.first));
      compiled.ports = cut.second;
      compiled.sums_size = cut.first.sums_size;
    }
    recipe.programs[samples] = compiled.program.get();
    if (recipe.pipeline) recipe.pipeline->ports[samples] = &compiled.ports;
    sums_size = compiled.sums_size;
  }
  const bool overlap = phase == Phase::kTrain && device_.traits().overlaps_transfers &&
                       sharding_.is_whole() && recipe.shares.size() > 1;
  recipe.buckets =
      overlap ? CutIntoBuckets(workload_.model, sums_size) : std::vector<Range>{{0, sums_size}};
  return Pass{recipe.split.SamplesOf(share), BuildStep(recipe)};
}

}  // namespace ddp::engine
