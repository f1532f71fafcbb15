#include "worker/engine/train/evaluator.h"

#include <cmath>

#include "worker/engine/train/metrics.h"

namespace ddp::engine {

int64_t Evaluator::StepsBetweenValidations() const {
  const v1::EvaluationSpec& evaluation = workload_.spec.evaluation();
  return evaluation.every_steps() +
         evaluation.every_epochs() * workload_.schedule.steps_per_epoch();
}

absl::StatusOr<EvalMetrics> Evaluator::Evaluate(Phase phase) {
  DDP_ASSIGN_OR_RETURN(EvalMetrics score, executor_.Evaluate(phase, [this](Range /*samples*/) {
    return session_.over().stop_requested() ? runtime::GenerationOver() : absl::OkStatus();
  }));
  // It counts neither as training time nor toward the balance.
  state_.TakeStepSeconds();
  executor_.TakeWork();
  if (!std::isfinite(score.loss)) {
    return Diverged(absl::StrCat("the ", phase == Phase::kTest ? "test" : "validation",
                                 " loss is not finite after step ", state_.steps()),
                    state_.steps());
  }
  score.step = state_.steps();
  return score;
}

void Evaluator::Record(const std::vector<EvalMetrics>& validations) {
  if (session_.leads()) RecordValidations(session_.recorder(), workload_, validations);
}

absl::StatusOr<bool> Evaluator::ValidateIfDue() {
  const v1::EvaluationSpec& evaluation = workload_.spec.evaluation();
  TrainingState& progress = state_.progress();
  const int64_t every = StepsBetweenValidations();
  const int64_t latest = progress.validations.empty() ? 0 : progress.validations.back().step;
  if (every == 0 || state_.steps() % every != 0 || state_.steps() == latest) return false;
  std::vector<EvalMetrics> validations = progress.validations;
  DDP_ASSIGN_OR_RETURN(validations.emplace_back(), Evaluate(Phase::kValidation));
  const bool best = BestOf(validations, evaluation.early_stopping()) == std::ssize(validations) - 1;
  if (best && evaluation.has_early_stopping()) {
    DDP_ASSIGN_OR_RETURN(std::vector<float> weights,
                         state_.GatherValues(std::ssize(workload_.model.weights()), true));
    progress.best_weights = std::make_shared<std::vector<float>>(std::move(weights));
  } else if (best) {
    progress.best_weights = nullptr;
  }
  progress.validations = std::move(validations);
  Record(progress.validations);
  return best;
}

absl::StatusOr<EvalMetrics> Evaluator::TestBestWeights() {
  DeviceState& values = executor_.state();
  DDP_ASSIGN_OR_RETURN(runtime::StateShard latest, values.ReadShard());
  values.Set(runtime::StateShard(*state_.progress().best_weights));
  const absl::Status placed = values.Place();
  absl::StatusOr<EvalMetrics> test = placed.ok() ? Evaluate(Phase::kTest) : placed;
  values.Set(std::move(latest));
  return test;
}

absl::StatusOr<std::span<const float>> Evaluator::Conclude(v1::JobResult& findings) {
  const v1::EvaluationSpec& evaluation = workload_.spec.evaluation();
  const TrainingState& progress = state_.progress();
  const auto describe = [&](Phase phase, const EvalMetrics& score) {
    return Describe(score, workload_.spec, workload_.data.at(phase).size());
  };
  int64_t step = state_.steps();
  findings.set_stopped_early(step < workload_.schedule.total_steps());
  if (workload_.data.contains(Phase::kValidation)) {
    std::vector<EvalMetrics> validations = progress.validations;
    if (validations.empty() || validations.back().step != step) {
      DDP_ASSIGN_OR_RETURN(validations.emplace_back(), Evaluate(Phase::kValidation));
      Record(validations);
    }
    const EvalMetrics& chosen = evaluation.has_early_stopping() && progress.best_weights
                                    ? validations[BestOf(validations, evaluation.early_stopping())]
                                    : validations.back();
    *findings.mutable_validation() = describe(Phase::kValidation, chosen);
    step = chosen.step;
  }
  const bool goes_back = step != state_.steps();
  if (workload_.data.contains(Phase::kTest)) {
    DDP_ASSIGN_OR_RETURN(EvalMetrics test, goes_back ? TestBestWeights() : Evaluate(Phase::kTest));
    test.step = step;
    *findings.mutable_test() = describe(Phase::kTest, test);
    findings.set_test_loss(findings.test().loss());
    if (findings.test().has_accuracy()) findings.set_test_accuracy(findings.test().accuracy());
  }
  return std::span(goes_back ? *progress.best_weights : state_.verified()->values);
}

}  // namespace ddp::engine
