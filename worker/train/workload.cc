#include "worker/train/workload.h"

#include <charconv>

#include "worker/graph/passes.h"

namespace ddp {
namespace {

absl::Status Prepare(Dataset& data, const v1::JobSpec& spec, const Shape& input_shape,
                     const Graph& forward) {
  DDP_RETURN_IF_ERROR(data.CheckLabels(forward.values[forward.logits].size));
  return data.Normalize(spec.data().normalize(), input_shape[0]);
}

template <typename Content>
std::string DigestOf(const Content& content) {
  Digest digest;
  content.AddTo(digest);
  return digest.Hex();
}

}  // namespace

absl::StatusOr<Workload> Workload::Load(const v1::JobSpec& spec) {
  DDP_ASSIGN_OR_RETURN(Model model, Model::Load(spec.model()));
  DDP_ASSIGN_OR_RETURN(Dataset train, Dataset::Load(spec.data().train(), "data.train"));
  DDP_ASSIGN_OR_RETURN(const Shape input_shape,
                       Within(train.inputs_name, model.InputShapeFor(train.sample_shape)));
  DDP_ASSIGN_OR_RETURN(const Graph forward, model.Forward(1, input_shape));
  DDP_RETURN_IF_ERROR(Prepare(train, spec, input_shape, forward));

  std::optional<Dataset> test;
  if (spec.data().has_test()) {
    DDP_ASSIGN_OR_RETURN(test, Dataset::Load(spec.data().test(), "data.test"));
    if (model.InputShapeFor(test->sample_shape).value_or(Shape()) != input_shape) {
      return BadInput(test->inputs_name, " has samples of the shape ",
                      FormatShape(test->sample_shape), ", but the training samples have ",
                      FormatShape(train.sample_shape), ". Give files that belong together.");
    }
    DDP_RETURN_IF_ERROR(Prepare(*test, spec, input_shape, forward));
  }

  DDP_ASSIGN_OR_RETURN(const Schedule schedule, Schedule::Create(spec, train.size()));
  const double uses_per_weight = static_cast<double>(ForwardMultiplyAdds(forward)) /
                                 static_cast<double>(model.parameter_count());
  const int64_t micro_batch = spec.has_micro_batch()
                                  ? std::min(spec.micro_batch(), spec.global_batch())
                                  : DefaultMicroBatch(spec.global_batch(), uses_per_weight);
  Workload workload = {spec,        std::move(model), std::move(train), std::move(test),
                       input_shape, schedule,         micro_batch};
  workload.model_digest = DigestOf(workload.model);
  workload.train_digest = DigestOf(workload.train);
  if (workload.test) workload.test_digest = DigestOf(*workload.test);
  return workload;
}

absl::StatusOr<Graph> Workload::GraphFor(Phase phase, int64_t samples) const {
  DDP_ASSIGN_OR_RETURN(Graph graph, model.Forward(samples, input_shape));
  if (spec.precision() == "tf32") graph.precision = Precision::kTf32;
  if (spec.precision() == "bf16") graph.precision = Precision::kBf16;
  FuseRelus(graph);
  phase == Phase::kTrain ? AppendLossAndGradients(graph, std::ssize(model.initial_weights()))
                         : AppendLoss(graph);
  return graph;
}

std::map<std::string, std::string> Workload::Math() const {
  // The engine computes in floats, and this is the shortest text that tells them apart.
  const auto number = [](double value) {
    char text[32];
    return std::string(text, std::to_chars(text, std::end(text), static_cast<float>(value)).ptr);
  };
  const auto numbers = [&](const std::vector<float>& values) {
    return absl::StrJoin(values, " ",
                         [&](std::string* out, float value) { *out += number(value); });
  };
  const auto truth = [](bool value) { return value ? "true" : "false"; };
  const v1::OptimizerSpec& optimizer = spec.optimizer();
  return {{"model", "checksum " + model_digest},
          {"data.train", "checksum " + train_digest},
          {"data.normalize.mean", numbers(train.mean)},
          {"data.normalize.std", numbers(train.deviation)},
          {"loss", spec.loss()},
          {"optimizer.type", optimizer.type()},
          {"optimizer.lr", number(optimizer.lr())},
          {"optimizer.momentum", number(optimizer.momentum())},
          {"optimizer.weight_decay", number(optimizer.weight_decay())},
          {"optimizer.nesterov", truth(optimizer.nesterov())},
          {"global_batch", absl::StrCat(spec.global_batch())},
          {"micro_batch", absl::StrCat(micro_batch)},
          {"shuffle", truth(spec.shuffle())},
          {"drop_last", truth(spec.drop_last())},
          {"seed", absl::StrCat(spec.seed())},
          {"precision", spec.precision()},
          {"reduction", spec.reduction()}};
}

v1::TrainingPlan Workload::Plan() const {
  v1::TrainingPlan plan;
  plan.set_global_batch(spec.global_batch());
  plan.set_micro_batch(micro_batch);
  plan.set_train_samples(train.size());
  plan.set_test_samples(test ? test->size() : 0);
  plan.set_steps_per_epoch(schedule.steps_per_epoch());
  plan.set_last_batch(schedule.Plan(schedule.steps_per_epoch() - 1).positions.size());
  plan.set_total_steps(schedule.total_steps());
  plan.set_parameters(model.parameter_count());
  return plan;
}

}  // namespace ddp
