#pragma once

#include <memory>
#include <vector>

#include "common/base/status.h"
#include "ddp/v1/job.pb.h"
#include "worker/engine/train/eval_metrics.h"

namespace ddp::engine {

// `updates` is how many had been made when what is not finite was computed.
inline absl::Status Diverged(absl::string_view what, int64_t updates) {
  return BadInput(what, updates == 0
                            ? ". No update caused that. Look in the model for a division by 0, a "
                              "root or logarithm of a "
                              "negative number, or an index that is out of range."
                            : ". Lower optimizer.lr, or check that the data is normalized. If the "
                              "loss was not rising, look in "
                              "the model for a division by 0, or an index that is out of range.");
}

// All that a job has learned. The position in the data follows from the number of steps.
struct TrainingState {
  int64_t steps() const { return std::ssize(history); }

  // The weights, then the optimizer's vectors, each laid out like the weights that change.
  std::vector<float> values;
  // Each step's statistics, so that any rank can write metrics.jsonl from its start.
  std::vector<BatchStats> history;
  double train_seconds = 0;
  // Whether some steps ran on another fingerprint.
  bool mixed = false;
  std::vector<EvalMetrics> validations;
  // Those of the best validation. Only with early stopping.
  std::shared_ptr<const std::vector<float>> best_weights;
  std::vector<v1::Reschedule> reschedules;
};

}  // namespace ddp::engine
