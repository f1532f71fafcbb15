#include "worker/train/replica.h"

#include "common/job_check.h"
#include "common/text.h"
#include "worker/graph/memory_plan.h"
#include "worker/train/step_script.h"

namespace ddp {
namespace {

// Device memory holds the weights, the optimizer's velocity, the parcel in which the host's bytes
// travel, and then the scripts' scratch.
constexpr Address kWeights = 0;
constexpr int64_t kParcelFloats = 32 * int64_t{kMostWorkers};

// The audit's place among the passes; no batch has this size.
constexpr std::pair<Phase, int64_t> kAudit = {Phase::kTrain, 0};

std::span<float> AsFloats(std::span<std::byte> bytes) {
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

SgdOptions OptionsOf(const v1::OptimizerSpec& optimizer) {
  return {.learning_rate = static_cast<float>(optimizer.lr()),
          .momentum = static_cast<float>(optimizer.momentum()),
          .weight_decay = static_cast<float>(optimizer.weight_decay()),
          .nesterov = optimizer.nesterov()};
}

template <typename Passes>
int64_t BytesFor(const Passes& passes) {
  Address end = 0;
  for (const auto& [key, pass] : passes) end = std::max(end, pass.script.end);
  return end * int64_t{sizeof(float)};
}

const Dataset& DataOf(const Workload& workload, Phase phase) {
  return phase == Phase::kTrain ? workload.train : *workload.test;
}

}  // namespace

Replica::Replica(Device& device, const Workload& workload)
    : device_(device), workload_(workload), parked_(InitialValues()) {}

std::vector<float> Replica::InitialValues() const {
  std::vector<float> values = workload_.model.initial_weights();
  values.resize(2 * weights_size());
  return values;
}

absl::Status Replica::PlaceValues() {
  if (!parked_.empty()) DDP_RETURN_IF_ERROR(device_.Write(kWeights, parked_));
  parked_ = std::vector<float>();
  return absl::OkStatus();
}

absl::Status Replica::Arrange(int rank, const std::vector<double>& costs) {
  rank_ = rank;
  costs_ = costs;
  DDP_RETURN_IF_ERROR(OpenFeeds());
  DDP_RETURN_IF_ERROR(Plan());
  if (const Address end = BytesFor(passes_) / int64_t{sizeof(float)}; end > reserved_) {
    DDP_ASSIGN_OR_RETURN(parked_, ReadValues());
    reserved_ = 0;
    DDP_RETURN_IF_ERROR(device_.Reserve(end));
    reserved_ = end;
  }
  DDP_RETURN_IF_ERROR(PlaceValues());
  for (auto& [key, pass] : passes_) {
    DDP_ASSIGN_OR_RETURN(pass.routine, device_.Record(pass.script));
  }
  return absl::OkStatus();
}

absl::Status Replica::OpenFeeds() {
  for (const Phase phase : {Phase::kTrain, Phase::kTest}) {
    if (feeds_.contains(phase) || (phase == Phase::kTest && !workload_.test)) continue;
    const Dataset& data = DataOf(workload_, phase);
    DDP_ASSIGN_OR_RETURN(
        auto feed, device_.OpenFeed(data, std::min(workload_.spec.global_batch(), data.size())));
    feeds_[phase] = std::move(feed);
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
  const SgdUpdate update = {.weights = kWeights,
                            .velocity = weights_size(),
                            .count = weights_size(),
                            .options = OptionsOf(workload_.spec.optimizer())};
  Passes passes;
  for (const auto& [phase, feed] : feeds_) {
    const int64_t samples = DataOf(workload_, phase).size();
    const int64_t full = std::min(workload_.spec.global_batch(), samples);
    const bool drops_last = phase == Phase::kTrain && workload_.spec.drop_last();
    for (const int64_t batch : {full, drops_last ? 0 : samples % full}) {
      if (batch == 0) continue;
      recipe.split = {batch, micro_batch};
      recipe.shares = recipe.split.ShareOut(costs_);
      recipe.feed = feed.get();
      recipe.update = phase == Phase::kTrain ? std::optional(update) : std::nullopt;
      DDP_ASSIGN_OR_RETURN(passes[Key(phase, batch)], PlanPass(phase, recipe));
    }
  }
  if (workload_.spec.verify() > 0) {
    DDP_ASSIGN_OR_RETURN(passes[kAudit],
                         PlanPass(Phase::kTrain, {.split = {audit_size(), audit_size()},
                                                  .shares = {{0, 1}},
                                                  .feed = feeds_[Phase::kTrain].get(),
                                                  .scratch = recipe.scratch}));
  }
  return passes;
}

absl::StatusOr<Replica::Pass> Replica::PlanPass(Phase phase, StepRecipe recipe) {
  // Smaller buckets would cost more in launches than their overlap saves.
  constexpr int64_t kSmallestBucket = 1 << 16;
  constexpr int64_t kBuckets = 8;
  DDP_ASSIGN_OR_RETURN(const Graph graph, workload_.GraphFor(phase, 1));
  const bool overlap = device_.traits().overlaps_transfers && recipe.shares.size() > 1;
  recipe.stages = CutIntoStages(
      graph, overlap ? std::max(kSmallestBucket, graph.sums_size / kBuckets) : graph.sums_size);

  const Range pieces = recipe.shares[recipe.rank];
  for (int64_t piece = pieces.first; piece < pieces.end; ++piece) {
    const int64_t samples = recipe.split.SamplesOf(piece).size();
    DDP_ASSIGN_OR_RETURN(recipe.programs[samples], ProgramFor(phase, samples));
  }
  return Pass{recipe.split.SamplesOf(pieces), BuildStepScript(recipe)};
}

absl::StatusOr<const Program*> Replica::ProgramFor(Phase phase, int64_t samples) {
  std::unique_ptr<Program>& program = programs_[{phase, samples}];
  if (program == nullptr) {
    DDP_ASSIGN_OR_RETURN(const Graph graph, workload_.GraphFor(phase, samples));
    DDP_ASSIGN_OR_RETURN(program, device_.Compile(graph));
  }
  return program.get();
}

absl::StatusOr<std::vector<float>> Replica::ReadValues() {
  if (!parked_.empty()) return parked_;
  std::vector<float> values(2 * weights_size());
  DDP_RETURN_IF_ERROR(device_.Read(kWeights, values));
  // The gaps between parameters collect whatever was in the sums' gaps.
  for (const int64_t half : {int64_t{0}, weights_size()}) {
    for (const Parameter& parameter : workload_.model.parameters()) {
      const int64_t end = half + parameter.offset + Volume(parameter.shape);
      std::fill(values.begin() + end, values.begin() + RoundUp(end, kAlignment), 0.0F);
    }
  }
  return values;
}

absl::StatusOr<std::string> Replica::Audit(std::span<const int64_t> samples) {
  const Pass& pass = passes_.at(kAudit);
  DDP_RETURN_IF_ERROR(pass.routine->Launch(samples));
  DDP_RETURN_IF_ERROR(device_.Collect().status());
  std::vector<float> gradient(weights_size());
  DDP_RETURN_IF_ERROR(device_.Read(pass.script.totals - weights_size(), gradient));
  return WeightsDigest(workload_.model.parameters(), gradient);
}

absl::Status Replica::AllGather(std::span<std::byte> all) {
  const int ranks = static_cast<int>(costs_.size());
  if (ranks == 1) return absl::OkStatus();
  const int64_t each = std::ssize(AsFloats(all)) / ranks;
  Exchange exchange;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank_) continue;
    exchange.sends.push_back({peer, parcel() + rank_ * each, each});
    exchange.receives.push_back({peer, parcel() + peer * each, each});
  }
  DDP_RETURN_IF_ERROR(device_.Write(parcel(), AsFloats(all)));
  DDP_RETURN_IF_ERROR(device_.Transfer(exchange));
  return device_.Read(parcel(), AsFloats(all));
}

absl::Status Replica::Spread(int from, const std::vector<int>& to, std::span<std::byte> data) {
  const std::span<float> floats = AsFloats(data);
  for (int64_t index = 0; index < DivideUp(std::ssize(floats), kParcelFloats); ++index) {
    const Range piece = Piece({0, std::ssize(floats)}, kParcelFloats, index);
    const std::span<float> part = floats.subspan(piece.first, piece.size());
    if (rank_ == from) {
      Exchange exchange;
      for (const int peer : to) exchange.sends.push_back({peer, parcel(), piece.size()});
      DDP_RETURN_IF_ERROR(device_.Write(parcel(), part));
      DDP_RETURN_IF_ERROR(device_.Transfer(exchange));
    } else {
      DDP_RETURN_IF_ERROR(device_.Transfer({.receives = {{from, parcel(), piece.size()}}}));
      DDP_RETURN_IF_ERROR(device_.Read(parcel(), part));
    }
  }
  return absl::OkStatus();
}

}  // namespace ddp
