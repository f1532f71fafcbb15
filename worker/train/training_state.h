#pragma once

#include <string>
#include <vector>

#include "common/schedule.h"
#include "worker/graph/graph.h"

namespace ddp {

// All that a job has learned. The position in the data follows from the number of steps.
struct TrainingState {
  int64_t steps() const { return std::ssize(history); }

  // The weights, then the optimizer's velocity in the same layout.
  std::vector<float> values;
  // Each step's totals, so that any rank can write metrics.jsonl from its start.
  std::vector<Totals> history;
  double train_seconds = 0;
  // Whether some steps ran on another fingerprint.
  bool mixed = false;
};

// Means over samples.
struct Score {
  double loss = 0;
  double accuracy = 0;
};

inline Score Summarize(const Schedule& schedule, const std::vector<Totals>& history, Range steps) {
  Score sum;
  for (int64_t step = steps.first; step < steps.end; ++step) {
    sum.loss += history[step].loss;
    sum.accuracy += history[step].correct;
  }
  const auto samples =
      static_cast<double>(schedule.SamplesIn(steps.end) - schedule.SamplesIn(steps.first));
  return {sum.loss / samples, sum.accuracy / samples};
}

}  // namespace ddp
