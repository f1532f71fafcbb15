// How a Trainer validates, stops early and concludes.

#include <algorithm>
#include <cmath>

#include "worker/engine/train/trainer.h"

namespace ddp::engine {
namespace {

void Report(const Profile& profile, v1::JobResult& result) {
  for (const auto& [name, cost] : profile) {
    v1::KernelTime& kernel = *result.add_profile();
    kernel.set_name(name);
    kernel.set_calls(cost.calls);
    kernel.set_seconds(cost.seconds);
    kernel.set_flops(cost.flops);
  }
  std::sort(result.mutable_profile()->begin(), result.mutable_profile()->end(),
            [](const auto& a, const auto& b) { return a.seconds() > b.seconds(); });
}

}  // namespace

absl::StatusOr<EvalMetrics> Trainer::Evaluate(Phase phase) {
  DDP_ASSIGN_OR_RETURN(EvalMetrics score, executor_.Evaluate(phase, [this](Range /*samples*/) {
    return membership_->over.stop_requested() ? runtime::GenerationOver() : absl::OkStatus();
  }));
  // It counts neither as training time nor toward the balance.
  since_step_ = {};
  executor_.TakeTimes();
  if (!std::isfinite(score.loss)) {
    return Diverged(absl::StrCat("the ", phase == Phase::kTest ? "test" : "validation",
                                 " loss is not finite after step ", steps()));
  }
  score.step = steps();
  return score;
}

int64_t Trainer::StepsBetweenValidations() const {
  const v1::EvaluationSpec& evaluation = spec_.evaluation();
  return evaluation.every_steps() + evaluation.every_epochs() * schedule_.steps_per_epoch();
}

absl::StatusOr<bool> Trainer::ValidateIfDue() {
  std::vector<EvalMetrics>& validations = state_.validations;
  const int64_t every = StepsBetweenValidations();
  const int64_t latest = validations.empty() ? 0 : validations.back().step;
  if (every == 0 || steps() % every != 0 || steps() == latest) return false;
  DDP_ASSIGN_OR_RETURN(const EvalMetrics score, Evaluate(Phase::kValidation));
  std::vector<EvalMetrics> with_it = validations;
  with_it.push_back(score);
  const bool best = BestOf(with_it, spec_.evaluation().early_stopping()) == std::ssize(validations);
  if (best && spec_.evaluation().has_early_stopping()) {
    DDP_ASSIGN_OR_RETURN(std::vector<float> weights,
                         GatherValues(std::ssize(workload_.model.weights()), true));
    state_.best_weights = std::make_shared<std::vector<float>>(std::move(weights));
  } else if (best) {
    state_.best_weights = nullptr;
  }
  validations = std::move(with_it);
  recorder_.Validated(validations);
  return best;
}

absl::Status Trainer::WriteTrace() {
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> events,
                       GatherLetters(*membership_, trace_.Events(membership_->rank)));
  return leads() ? folder_->Write(runtime::kTraceFile, Trace::File(events)) : absl::OkStatus();
}

// It leaves the state alone, so that a longer job goes on as if this one had never ended.
absl::Status Trainer::Conclude() {
  if (spec_.trace()) DDP_RETURN_IF_ERROR(WriteTrace());
  v1::JobResult findings;
  Report(profile_, findings);
  findings.set_stopped_early(steps() < schedule_.total_steps());
  const auto describe = [&](Phase phase, const EvalMetrics& score) {
    return Describe(score, spec_, workload_.data.at(phase).size());
  };
  std::span<const float> weights = verified_->values;
  int64_t step = steps();
  if (workload_.data.contains(Phase::kValidation)) {
    std::vector<EvalMetrics> validations = state_.validations;
    if (validations.empty() || validations.back().step != steps()) {
      DDP_ASSIGN_OR_RETURN(validations.emplace_back(), Evaluate(Phase::kValidation));
      recorder_.Validated(validations);
    }
    const bool goes_back = spec_.evaluation().has_early_stopping() && state_.best_weights;
    const EvalMetrics& chosen =
        goes_back ? validations[BestOf(validations, spec_.evaluation().early_stopping())]
                  : validations.back();
    *findings.mutable_validation() = describe(Phase::kValidation, chosen);
    if (step = chosen.step; step != steps()) weights = *state_.best_weights;
  }
  if (workload_.data.contains(Phase::kTest)) {
    StateShard latest;
    if (step != steps()) {
      DDP_ASSIGN_OR_RETURN(latest, executor_.ReadPieces());
      executor_.SetPieces(StateShard(*state_.best_weights));
    }
    const absl::Status placed = executor_.PlaceValues();
    absl::StatusOr<EvalMetrics> test = placed.ok() ? Evaluate(Phase::kTest) : placed;
    executor_.SetPieces(std::move(latest));
    DDP_RETURN_IF_ERROR(test.status());
    test->step = step;
    *findings.mutable_test() = describe(Phase::kTest, *test);
  }
  if (!leads()) return absl::OkStatus();
  checkpoints_.AwaitIdle();
  return recorder_.Succeed(weights, findings);
}

}  // namespace ddp::engine
