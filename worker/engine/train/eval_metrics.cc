#include "worker/engine/train/eval_metrics.h"

#include <cmath>

#include "worker/engine/graph/elementary.h"

namespace ddp::engine {

void EvalMetrics::Add(const BatchStats& batch) {
  loss += batch.loss;
  weight += batch.weight;
  guesses += batch.guesses;
  correct += batch.correct;
  within_top_k += batch.within_top_k;
}

EvalMetrics Summarize(const std::vector<BatchStats>& history, Range steps) {
  EvalMetrics sum = {.step = steps.end};
  for (int64_t step = steps.first; step < steps.end; ++step) sum.Add(history[step]);
  return sum;
}

v1::Evaluation Describe(const EvalMetrics& score, const v1::JobSpec& spec, int64_t samples) {
  v1::Evaluation evaluation;
  evaluation.set_step(score.step);
  evaluation.set_samples(samples);
  evaluation.set_loss(score.mean_loss());
  if (score.guesses > 0) evaluation.set_accuracy(score.accuracy());
  if (score.guesses > 0 && spec.loss() == "cross_entropy") {
    evaluation.set_top_k(spec.evaluation().top_k());
    evaluation.set_top_k_accuracy(score.within_top_k / score.guesses);
    evaluation.set_perplexity(Exp(std::min(score.mean_loss(), 700.0)));  // JSON has no infinity.
  }
  return evaluation;
}

int64_t BestOf(std::span<const EvalMetrics> validations, const v1::EarlyStopping& rule) {
  const auto merit = [&](int64_t i) {
    return rule.metric() == "accuracy" ? validations[i].accuracy() : -validations[i].mean_loss();
  };
  int64_t best = -1;
  for (int64_t i = 0; i < std::ssize(validations); ++i) {
    if (best < 0 || merit(i) > merit(best) + rule.min_delta()) best = i;
  }
  return best;
}

bool ShouldStop(std::span<const EvalMetrics> validations, const v1::EvaluationSpec& evaluation) {
  const v1::EarlyStopping& rule = evaluation.early_stopping();
  return evaluation.has_early_stopping() &&
         std::ssize(validations) - 1 - BestOf(validations, rule) >= rule.patience();
}

}  // namespace ddp::engine
