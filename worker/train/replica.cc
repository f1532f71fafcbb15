#include "worker/train/replica.h"

#include <set>

#include "common/text.h"
#include "worker/graph/passes.h"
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

}  // namespace

absl::StatusOr<std::unique_ptr<Replica>> Replica::Create(Device& device, const Workload& workload,
                                                         const Membership& membership) {
  auto replica = std::make_unique<Replica>(device, workload);
  DDP_RETURN_IF_ERROR(replica->PlanPhase(Phase::kTrain, workload.train, membership));
  if (workload.test)
    DDP_RETURN_IF_ERROR(replica->PlanPhase(Phase::kTest, *workload.test, membership));
  DDP_RETURN_IF_ERROR(replica->Allocate());
  DDP_RETURN_IF_ERROR(device.Write(kWeights, workload.model.initial_weights()));
  for (auto& [key, pass] : replica->passes_) {
    DDP_ASSIGN_OR_RETURN(pass.routine, device.Record(pass.script));
  }
  return replica;
}

absl::Status Replica::PlanPhase(Phase phase, const Dataset& data, const Membership& membership) {
  const bool training = phase == Phase::kTrain;
  const int64_t full = std::min(workload_.spec.global_batch(), data.size());
  std::set<int64_t> batches = {full};
  if (data.size() % full != 0 && !(training && workload_.spec.drop_last()))
    batches.insert(data.size() % full);
  DDP_ASSIGN_OR_RETURN(feeds_.emplace_back(), device_.OpenFeed(data, full));

  for (const int64_t batch : batches) {
    StepRecipe recipe = {.split = {batch, workload_.micro_batch},
                         .rank = membership.rank,
                         .world_size = membership.size,
                         .streams = device_.traits().streams,
                         .feed = feeds_.back().get(),
                         .sums_size = (training ? weights_size() : 0) + kTotalsSize,
                         .weights = kWeights,
                         .scratch = 2 * weights_size()};
    if (training) {
      recipe.update = {.weights = kWeights,
                       .velocity = weights_size(),
                       .count = weights_size(),
                       .options = OptionsOf(workload_.spec.optimizer())};
    }
    const Range pieces = recipe.split.PiecesOf(membership.rank, membership.size);
    for (int64_t piece = pieces.first; piece < pieces.end; ++piece) {
      const int64_t samples = recipe.split.SamplesOf(piece).size();
      DDP_ASSIGN_OR_RETURN(recipe.programs[samples], ProgramFor(phase, samples));
    }
    passes_[{phase, batch}] = {recipe.split.SamplesOf(pieces), BuildStepScript(recipe)};
  }
  return absl::OkStatus();
}

absl::StatusOr<const Program*> Replica::ProgramFor(Phase phase, int64_t samples) {
  std::unique_ptr<Program>& program = programs_[{phase, samples}];
  if (program == nullptr) {
    DDP_ASSIGN_OR_RETURN(Graph graph, workload_.model.Forward(samples, workload_.input_shape));
    FuseRelus(graph);
    phase == Phase::kTrain ? AppendLossAndGradients(graph, weights_size()) : AppendLoss(graph);
    DDP_ASSIGN_OR_RETURN(program, device_.Compile(graph));
  }
  return program.get();
}

absl::Status Replica::Allocate() {
  Address end = 0;
  for (const auto& [key, pass] : passes_) end = std::max(end, pass.script.end);
  const int64_t needed = end * int64_t{sizeof(float)};
  DDP_ASSIGN_OR_RETURN(const int64_t free, device_.FreeBytes());
  if (needed > free) {
    return BadInput("the job needs ", FormatBytes(needed), " on ", device_.traits().description,
                    ", which has ", FormatBytes(free), ". Use a smaller micro_batch.");
  }
  return device_.Reserve(end);
}

absl::StatusOr<std::vector<float>> Replica::ReadWeights() {
  std::vector<float> weights(weights_size());
  DDP_RETURN_IF_ERROR(device_.Read(kWeights, weights));
  return weights;
}

}  // namespace ddp
