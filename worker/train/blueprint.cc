#include "worker/train/blueprint.h"

namespace ddp {
namespace {

// The backward pass completes the sums from their end, so that is where the first part lies.
std::vector<Range> CutIntoParts(const Model& model, int64_t sums_size) {
  // Smaller parts would cost more in launches than their overlap saves.
  constexpr int64_t kSmallest = 1 << 16;
  constexpr int64_t kMost = 8;
  std::vector<Range> parts;
  int64_t end = sums_size;
  for (auto next = model.parameters().rbegin(); next != model.parameters().rend(); ++next) {
    if (!next->frozen && next->offset > 0 &&
        end - next->offset >= std::max(kSmallest, sums_size / kMost))
      parts.push_back({next->offset, std::exchange(end, next->offset)});
  }
  parts.push_back({0, end});
  return parts;
}

}  // namespace

int64_t Blueprint::BytesFor(const Passes& passes) {
  Address end = 0;
  for (const auto& [key, pass] : passes) end = std::max(end, pass.script.end);
  return end * int64_t{sizeof(float)};
}

absl::StatusOr<Blueprint::Passes> Blueprint::Plan(int rank, const std::vector<double>& costs,
                                                  int streams) {
  Passes passes;
  for (const auto& [phase, data] : workload_.data) {
    for (const int64_t batch : workload_.BatchSizes(phase)) {
      StepRecipe recipe = layout_.RecipeFor(rank, phase, batch, costs);
      recipe.streams = streams;
      recipe.sum_window = device_.traits().sum_window;
      if (workload_.spec.reduction() == "fast")
        recipe.reduction = device_.traits().has_all_reduce && layout_.is_whole()
                               ? Reduction::kAllReduce
                               : Reduction::kRankTotals;
      DDP_ASSIGN_OR_RETURN(passes[Key(phase, batch)], PlanPass(rank, phase, std::move(recipe)));
    }
  }
  if (workload_.spec.verify() > 0 && workload_.data.contains(Phase::kTrain) && layout_.is_whole()) {
    const int64_t size = std::min(layout_.micro_batch(), workload_.train().size());
    DDP_ASSIGN_OR_RETURN(
        passes[kAudit], PlanPass(rank, Phase::kTrain, {.split = {size, size}, .shares = {{0, 1}}}));
  }
  return passes;
}

absl::StatusOr<Blueprint::Passes> Blueprint::PlanWithin(int64_t bytes, int rank,
                                                        const std::vector<double>& costs,
                                                        int streams) {
  for (;; streams /= 2) {
    DDP_ASSIGN_OR_RETURN(Passes passes, Plan(rank, costs, streams));
    if (BytesFor(passes) <= bytes || streams == 1) return passes;
  }
}

absl::StatusOr<int64_t> Blueprint::LeastBytes() {
  constexpr int kReplicasToTry = 8;  // Further ones differ by a buffer at most.
  const std::vector<double> even(layout_.ranks(), 1);
  int64_t most = 0;
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    if (rank % layout_.replicas() >= kReplicasToTry) continue;
    DDP_ASSIGN_OR_RETURN(const Passes passes, Plan(rank, even, 1));
    most = std::max(most, BytesFor(passes));
  }
  return most;
}

absl::StatusOr<Blueprint::Pass> Blueprint::PlanPass(int rank, Phase phase, StepRecipe recipe) {
  const Holding& holding = layout_.HoldingOf(rank);
  recipe.scratch = holding.end + kParcelFloats;
  int64_t sums_size = kTotalsSize + (phase == Phase::kTrain ? holding.gradient_size : 0);
  const Range pieces = recipe.shares[recipe.rank];
  for (int64_t piece = pieces.first; piece < pieces.end; ++piece) {
    const int64_t samples = recipe.split.SamplesOf(piece).size();
    Compiled& compiled = programs_[{layout_.StageOf(rank), phase, samples}];
    if (compiled.program == nullptr) {
      DDP_ASSIGN_OR_RETURN(const auto cut, layout_.GraphFor(rank, phase, samples));
      DDP_ASSIGN_OR_RETURN(compiled.program, device_.Compile(cut.first));
      compiled.ports = cut.second;
      compiled.sums_size = cut.first.sums_size;
    }
    recipe.programs[samples] = compiled.program.get();
    if (recipe.pipeline) recipe.pipeline->ports[samples] = &compiled.ports;
    sums_size = compiled.sums_size;
  }
  const bool overlap = phase == Phase::kTrain && device_.traits().overlaps_transfers &&
                       layout_.is_whole() && recipe.shares.size() > 1;
  recipe.parts =
      overlap ? CutIntoParts(workload_.model, sums_size) : std::vector<Range>{{0, sums_size}};
  return Pass{recipe.split.SamplesOf(pieces), BuildStepScript(recipe)};
}

}  // namespace ddp
