#include "worker/engine/train/metrics.h"

#include <absl/strings/str_format.h>

#include "common/job/json.h"
#include "worker/engine/workload/rates.h"

namespace ddp::engine {
namespace {

// The line has the fields of v1::StepMetrics.
void AddStep(runtime::RunHistory& history, const Workload& workload, int64_t step,
             const BatchStats& stats, float rate) {
  using runtime::WithShortestDigits;
  const StepPlan plan = workload.schedule.Plan(step);
  history.BeginStep(step + 1, plan.epoch + 1, plan.positions.size(), stats.weight);
  history.AddLoss(WithShortestDigits(stats.loss / DivisorFor(stats.weight)), stats.loss);
  if (stats.guesses > 0) history.Set("accuracy", WithShortestDigits(stats.correct / stats.guesses));
  history.Set("lr", WithShortestDigits(rate));
  history.EndStep();
}

std::string InWords(const EvalMetrics& score) {
  return absl::StrFormat(
      "loss %.4f%s", score.mean_loss(),
      score.guesses > 0 ? absl::StrFormat(", accuracy %.2f%%", 100 * score.accuracy()) : "");
}

}  // namespace

void RecordHistory(runtime::RunRecorder& recorder, const Workload& workload,
                   const TrainingState& state) {
  recorder.Rewrite([&workload, steps = state.history, changes = state.reschedules,
                    seconds = state.train_seconds](runtime::RunHistory& history) {
    for (int64_t step = 0; step < std::ssize(steps); ++step)
      AddStep(history, workload, step, steps[step], RateAt(workload, changes, step));
    history.seconds = seconds;
  });
}

void RecordLatestStep(runtime::RunRecorder& recorder, const Workload& workload,
                      const TrainingState& state) {
  const int64_t steps = state.steps();
  recorder.Record([&workload, steps, stats = state.history.back(),
                   seconds = state.train_seconds](runtime::RunHistory& history) {
    AddStep(history, workload, steps - 1, stats, RateAt(workload, {}, steps - 1));
    history.seconds = seconds;
  });
  if (const int64_t length = workload.schedule.steps_per_epoch(); steps % length == 0) {
    recorder.Log(absl::StrCat("epoch ", steps / length, ": ",
                              InWords(Summarize(state.history, {steps - length, steps}))));
  }
}

void RecordValidations(runtime::RunRecorder& recorder, const Workload& workload,
                       const std::vector<EvalMetrics>& validations) {
  if (validations.empty()) return;
  const int64_t samples = workload.Plan().validation_samples();
  std::string lines;
  constexpr int64_t kMaxCharted = 300;
  v1::TrainerEvent event;
  const int64_t count = std::ssize(validations);
  for (int64_t at = 0; at < count; ++at) {
    const v1::Evaluation described = Describe(validations[at], workload.spec, samples);
    lines += ToJson(described, JsonStyle::kOneLine) + "\n";
    if ((count - 1 - at) % DivideUp(count, kMaxCharted) == 0)
      *event.mutable_validations()->add_evaluations() = described;
  }
  recorder.Announce(std::move(event));
  recorder.Log(absl::StrCat("validation after step ", validations.back().step, ": ",
                            InWords(validations.back())));
  recorder.WriteValidations(lines);
}

}  // namespace ddp::engine
