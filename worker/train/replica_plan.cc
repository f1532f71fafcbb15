// How a Replica gets its routines and its memory.

#include "common/cores.h"
#include "common/job_check.h"
#include "common/text.h"
#include "worker/train/replica.h"

namespace ddp {
namespace {

template <typename Passes>
int64_t BytesFor(const Passes& passes) {
  Address end = 0;
  for (const auto& [key, pass] : passes) end = std::max(end, pass.script.end);
  return end * int64_t{sizeof(float)};
}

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

absl::Status Replica::Arrange(int rank, const std::vector<double>& costs) {
  rank_ = rank;
  costs_ = costs;
  DDP_RETURN_IF_ERROR(OpenFeeds());
  DDP_RETURN_IF_ERROR(Plan());
  if (const Address end = BytesFor(passes_) / int64_t{sizeof(float)}; end > reserved_) {
    const bool untouched = reserved_ == 0 && parked_.empty();
    if (!untouched) {
      DDP_ASSIGN_OR_RETURN(parked_, ReadValues());
    }
    reserved_ = 0;
    DDP_RETURN_IF_ERROR(device_.Reserve(end));
    if (untouched) DDP_RETURN_IF_ERROR(device_.Write(kWeights, workload_.model.weights()));
    reserved_ = end;
  }
  DDP_RETURN_IF_ERROR(PlaceValues());
  for (auto& [key, pass] : passes_) {
    DDP_ASSIGN_OR_RETURN(pass.routine, device_.Record(pass.script));
  }
  return absl::OkStatus();
}

absl::Status Replica::OpenFeeds() {
  constexpr int kMostLoaderThreads = 16;
  const DeviceTraits& traits = device_.traits();
  const int threads =
      traits.kind == "cpu" ? traits.streams : std::min(UsableCores(), kMostLoaderThreads);
  for (const auto& [phase, data] : workload_.data) {
    if (supplies_.contains(phase)) continue;
    const int64_t most = std::min(workload_.spec.global_batch(), data.size());
    DDP_ASSIGN_OR_RETURN(auto loader, Loader::Open(data, most, threads));
    DDP_ASSIGN_OR_RETURN(auto feed, device_.OpenFeed(loader->table(), most));
    supplies_[phase] = {std::move(loader), std::move(feed)};
  }
  return absl::OkStatus();
}

absl::Status Replica::Plan() {
  for (int streams = device_.traits().streams;; streams /= 2) {
    DDP_ASSIGN_OR_RETURN(passes_, PlanPasses(workload_.micro_batch, streams));
    DDP_ASSIGN_OR_RETURN(const int64_t free, device_.FreeBytes());
    if (BytesFor(passes_) <= free) return absl::OkStatus();
    if (streams == 1) return OutOfMemory(BytesFor(passes_), free);
  }
}

absl::Status Replica::OutOfMemory(int64_t needed, int64_t free) {
  const std::string problem =
      absl::StrCat("out of memory on ", device_.traits().description, ": the job needs ",
                   Count(needed, "byte"), ", and ", WithCommas(free), " are free. ");
  for (int64_t size = workload_.micro_batch / 2;
       size * kMostMicroBatches >= workload_.spec.global_batch(); size /= 2) {
    DDP_ASSIGN_OR_RETURN(const Passes passes, PlanPasses(size, 1));
    if (BytesFor(passes) <= free) return BadInput(problem, "It fits with micro_batch: ", size);
  }
  return BadInput(problem, "No micro_batch fits; use a smaller model or a larger device.");
}

absl::StatusOr<Replica::Passes> Replica::PlanPasses(int64_t micro_batch, int streams) {
  StepRecipe recipe = {
      .rank = rank_, .streams = streams, .weights = kWeights, .scratch = parcel() + kParcelFloats};
  if (workload_.spec.reduction() == "fast") {
    recipe.reduction =
        device_.traits().has_all_reduce ? Reduction::kAllReduce : Reduction::kRankTotals;
  }
  Update update = workload_.update;
  update.weights = kWeights;
  update.first_moment = kWeights + std::ssize(workload_.model.weights());
  update.second_moment = update.first_moment + workload_.model.trained_size();
  Passes passes;
  for (const auto& [phase, supply] : supplies_) {
    const int64_t samples = workload_.data.at(phase).size();
    const int64_t full = std::min(workload_.spec.global_batch(), samples);
    const bool drops_last = phase == Phase::kTrain && workload_.spec.drop_last();
    for (const int64_t batch : {full, drops_last ? 0 : samples % full}) {
      if (batch == 0) continue;
      recipe.split = {batch, micro_batch};
      recipe.shares = recipe.split.ShareOut(costs_);
      recipe.feed = supply.feed.get();
      recipe.update = phase == Phase::kTrain ? std::optional(update) : std::nullopt;
      DDP_ASSIGN_OR_RETURN(passes[Key(phase, batch)], PlanPass(phase, recipe));
    }
  }
  if (workload_.spec.verify() > 0 && supplies_.contains(Phase::kTrain)) {
    DDP_ASSIGN_OR_RETURN(passes[kAudit],
                         PlanPass(Phase::kTrain, {.split = {audit_size(), audit_size()},
                                                  .shares = {{0, 1}},
                                                  .feed = supplies_[Phase::kTrain].feed.get(),
                                                  .scratch = recipe.scratch}));
  }
  return passes;
}

absl::StatusOr<Replica::Pass> Replica::PlanPass(Phase phase, StepRecipe recipe) {
  int64_t sums_size = kTotalsSize + (phase == Phase::kTrain ? workload_.model.trained_size() : 0);
  const Range pieces = recipe.shares[recipe.rank];
  for (int64_t piece = pieces.first; piece < pieces.end; ++piece) {
    const int64_t samples = recipe.split.SamplesOf(piece).size();
    DDP_ASSIGN_OR_RETURN(const Compiled* compiled, ProgramFor(phase, samples));
    recipe.programs[samples] = compiled->program.get();
    sums_size = compiled->sums_size;
  }
  const bool overlap =
      phase == Phase::kTrain && device_.traits().overlaps_transfers && recipe.shares.size() > 1;
  recipe.parts =
      overlap ? CutIntoParts(workload_.model, sums_size) : std::vector<Range>{{0, sums_size}};
  return Pass{recipe.split.SamplesOf(pieces), BuildStepScript(recipe)};
}

absl::StatusOr<const Replica::Compiled*> Replica::ProgramFor(Phase phase, int64_t samples) {
  Compiled& compiled = programs_[{phase, samples}];
  if (compiled.program == nullptr) {
    DDP_ASSIGN_OR_RETURN(const Graph graph, workload_.GraphFor(phase, samples));
    DDP_ASSIGN_OR_RETURN(compiled.program, device_.Compile(graph));
    compiled.sums_size = graph.sums_size;
  }
  return &compiled;
}

}  // namespace ddp
