#pragma once

#include <span>

#include "ddp/v1/job.pb.h"
#include "worker/graph/graph.h"

namespace ddp {

// The Totals of many batches.
struct Score {
  void Add(const Totals& batch);
  double mean_loss() const { return weight > 0 ? loss / weight : 0; }
  double accuracy() const { return guesses > 0 ? correct / guesses : 0; }

  int64_t step = 0;  // Those that the weights had had.
  double loss = 0;
  double weight = 0;
  double guesses = 0;
  double correct = 0;
  double within_top_k = 0;
};

Score Summarize(const std::vector<Totals>& history, Range steps);
v1::Evaluation Describe(const Score& score, const v1::JobSpec& spec, int64_t samples);

// The place of the best validation, by early stopping's measure. -1 if there is none.
int64_t BestOf(std::span<const Score> validations, const v1::EarlyStopping& rule);
bool ShouldStop(std::span<const Score> validations, const v1::EvaluationSpec& evaluation);

}  // namespace ddp
