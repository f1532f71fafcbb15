#include "worker/engine/train/own_loss.h"

#include <absl/strings/str_format.h>

#include "worker/engine/graph/passes.h"
#include "worker/engine/parallel/run_once.h"
#include "worker/engine/workload/objective.h"

namespace ddp::engine {
namespace {

// With BatchNorm in evaluation mode, since that is known to depend on the micro-batch.
BatchStats Score(const Workload& workload, Device& device, const Shape& samples) {
  const Model& model = workload.model;
  const bool training = !model.has_batch_norm();
  Graph graph = {.samples = std::ssize(samples), .fixed_draw = kFixedDraw};
  const std::vector<Tensor> outputs = Outputs(graph, model, workload.train(), training);
  FinishForward(graph,
                AppendLoss(graph, workload.spec, model, workload.train(), outputs, training));
  const std::vector<float> sums =
      RunOnce(device, graph, model.weights(), workload.train(), samples);
  return {sums[0], sums[1]};
}

std::optional<std::string> Compare(const Workload& workload, Device& device) {
  constexpr int64_t kSamples = 5;  // The parts differ in size, and each has more than one.
  constexpr double kRounding = 2e-5;
  Shape all = Sequence(kSamples);
  for (int64_t& sample : all) sample = sample * workload.train().size() / kSamples;
  const BatchStats whole = Score(workload, device, all);
  const BatchStats first = Score(workload, device, {all.begin(), all.begin() + 2});
  const BatchStats second = Score(workload, device, {all.begin() + 2, all.end()});
  const double together = whole.loss / whole.weight;
  const double apart = (first.loss + second.loss) / (first.weight + second.weight);
  const double size = (std::abs(first.loss) + std::abs(second.loss)) / whole.weight;
  if (!(std::abs(together - apart) > kRounding * size + 1e-7)) return std::nullopt;
  return absl::StrFormat(
      "loss is model, but micro-batches change that loss: %d samples score %g together and %g in "
      "two "
      "parts. Return a mean, and what it is divided by as an output named count. If the samples "
      "must "
      "meet, set micro_batch to global_batch.",
      kSamples, together, apart);
}

}  // namespace

absl::StatusOr<Workload> LoadAndTry(const v1::JobSpec& spec, Device& device) {
  DDP_ASSIGN_OR_RETURN(Workload workload, Workload::Load(spec, device.traits()));
  if (spec.loss() != "model" ||
      workload.micro_batch >= std::min(spec.global_batch(), workload.train().size()))
    return workload;
  // A model that does not fit one device, or that takes no such batch, goes without.
  const auto warning = Catching([&] { return Compare(workload, device); });
  if (warning.ok() && *warning) workload.warnings.push_back(**warning);
  return workload;
}

}  // namespace ddp::engine
