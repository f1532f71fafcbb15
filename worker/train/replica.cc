#include "worker/train/replica.h"

#include "common/job_check.h"
#include "common/text.h"
#include "worker/train/step_script.h"

namespace ddp {
namespace {

// Device memory holds the weights, then the optimizer's velocity, then the scripts' scratch.
constexpr Address kWeights = 0;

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

absl::StatusOr<std::unique_ptr<Replica>> Replica::Create(Device& device, const Workload& workload,
                                                         const Membership& membership) {
  auto replica = std::make_unique<Replica>(device, workload);
  for (const Phase phase : {Phase::kTrain, Phase::kTest}) {
    if (phase == Phase::kTest && !workload.test) continue;
    const Dataset& data = DataOf(workload, phase);
    DDP_ASSIGN_OR_RETURN(
        replica->feeds_[phase],
        device.OpenFeed(data, std::min(workload.spec.global_batch(), data.size())));
  }
  DDP_RETURN_IF_ERROR(replica->Plan(membership));
  DDP_RETURN_IF_ERROR(device.Reserve(BytesFor(replica->passes_) / int64_t{sizeof(float)}));
  DDP_RETURN_IF_ERROR(device.Write(kWeights, workload.model.initial_weights()));
  for (auto& [key, pass] : replica->passes_) {
    DDP_ASSIGN_OR_RETURN(pass.routine, device.Record(pass.script));
  }
  return replica;
}

absl::Status Replica::Plan(const Membership& membership) {
  for (int streams = device_.traits().streams;; streams /= 2) {
    DDP_ASSIGN_OR_RETURN(passes_, PlanPasses(membership, workload_.micro_batch, streams));
    DDP_ASSIGN_OR_RETURN(const int64_t free, device_.FreeBytes());
    if (BytesFor(passes_) <= free) return absl::OkStatus();
    if (streams == 1) return OutOfMemory(membership, BytesFor(passes_), free);
  }
}

absl::Status Replica::OutOfMemory(const Membership& membership, int64_t needed, int64_t free) {
  const std::string problem =
      absl::StrCat("out of memory on ", device_.traits().description, ": the job needs ",
                   Count(needed, "byte"), ", and ", WithCommas(free), " are free. ");
  for (int64_t size = workload_.micro_batch / 2;
       size * kMostMicroBatches >= workload_.spec.global_batch(); size /= 2) {
    DDP_ASSIGN_OR_RETURN(const Passes passes, PlanPasses(membership, size, 1));
    if (BytesFor(passes) <= free) return BadInput(problem, "It fits with micro_batch: ", size);
  }
  return BadInput(problem, "No micro_batch fits; use a smaller model or a larger device.");
}

absl::StatusOr<Replica::Passes> Replica::PlanPasses(const Membership& membership,
                                                    int64_t micro_batch, int streams) {
  StepRecipe recipe = {.rank = membership.rank,
                       .world_size = membership.size,
                       .streams = streams,
                       .weights = kWeights,
                       .scratch = 2 * weights_size()};
  if (workload_.spec.reduction() == "fast") {
    recipe.reduction =
        device_.traits().has_all_reduce ? Reduction::kAllReduce : Reduction::kRankTotals;
  }
  Passes passes;
  for (const auto& [phase, feed] : feeds_) {
    const int64_t samples = DataOf(workload_, phase).size();
    const int64_t full = std::min(workload_.spec.global_batch(), samples);
    const bool drops_last = phase == Phase::kTrain && workload_.spec.drop_last();
    for (const int64_t batch : {full, drops_last ? 0 : samples % full}) {
      if (batch == 0) continue;
      recipe.split = {batch, micro_batch};
      recipe.feed = feed.get();
      DDP_ASSIGN_OR_RETURN(passes[Key(phase, batch)], PlanPass(phase, recipe));
    }
  }
  return passes;
}

absl::StatusOr<Replica::Pass> Replica::PlanPass(Phase phase, StepRecipe recipe) {
  // Smaller buckets would cost more in launches than their overlap saves.
  constexpr int64_t kSmallestBucket = 1 << 16;
  constexpr int64_t kBuckets = 8;
  DDP_ASSIGN_OR_RETURN(const Graph graph, workload_.GraphFor(phase, 1));
  const bool overlap = device_.traits().overlaps_transfers && recipe.world_size > 1;
  recipe.stages = CutIntoStages(
      graph, overlap ? std::max(kSmallestBucket, graph.sums_size / kBuckets) : graph.sums_size);
  if (phase == Phase::kTrain) {
    recipe.update = {.weights = kWeights,
                     .velocity = weights_size(),
                     .count = weights_size(),
                     .options = OptionsOf(workload_.spec.optimizer())};
  }
  const Range pieces = recipe.split.PiecesOf(recipe.rank, recipe.world_size);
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

absl::StatusOr<std::vector<float>> Replica::ReadWeights() {
  std::vector<float> weights(weights_size());
  DDP_RETURN_IF_ERROR(device_.Read(kWeights, weights));
  return weights;
}

}  // namespace ddp
