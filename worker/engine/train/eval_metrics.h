#pragma once

#include <span>

#include "ddp/v1/job.pb.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine {

// The BatchStats of many batches.
struct EvalMetrics {
  void Add(const BatchStats& batch);
  double mean_loss() const { return weight > 0 ? loss / weight : 0; }
  double accuracy() const { return guesses > 0 ? correct / guesses : 0; }

  int64_t step = 0;  // Those that the weights had had.
  double loss = 0;
  double weight = 0;
  double guesses = 0;
  double correct = 0;
  double within_top_k = 0;
};

EvalMetrics Summarize(const std::vector<BatchStats>& history, Range steps);
v1::Evaluation Describe(const EvalMetrics& score, const v1::JobSpec& spec, int64_t samples);

// The place of the best validation, by early stopping's measure. -1 if there is none.
int64_t BestOf(std::span<const EvalMetrics> validations, const v1::EarlyStopping& rule);
bool ShouldStop(std::span<const EvalMetrics> validations, const v1::EvaluationSpec& evaluation);

}  // namespace ddp::engine
