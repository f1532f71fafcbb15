#pragma once

#include <map>
#include <string>
#include <vector>

namespace ddp::runtime {

// A run's metrics so far. A script's checkpoints store all but `unreported`.
struct RunHistory {
  // A line of metrics.jsonl. Steps and epochs count from 1.
  struct Line {
    int64_t step = 0;
    int64_t epoch = 0;
    int64_t samples = 0;
    std::vector<std::pair<std::string, double>> values;
  };
  struct Mean {
    double total = 0;
    double weight = 0;

    double value() const { return weight > 0 ? total / weight : 0; }
  };

  // `weight` is what the step's loss is a mean over.
  void BeginStep(int64_t step, int64_t epoch, int64_t step_samples, double weight);
  // A step may have several losses, which add up. `total` is `mean` times the step's weight.
  void AddLoss(double mean, double total);
  // Puts a value on the step's line.
  void Set(const std::string& name, double value);
  // The same, and the status API shows it. On the line, a name that is taken gets "logged_" in
  // front.
  void Log(const std::string& name, double value);
  // Moves the step's line to `lines`. The next step does that too.
  void EndStep();

  std::string lines;
  Line latest;
  bool latest_is_open = false;
  std::map<std::string, double> metrics;  // The last value of each that was logged.
  int64_t samples = 0;
  double seconds = 0;
  Mean epoch_loss;

  // Since the last report of progress.
  struct {
    bool any = false;
    Mean loss;
    int64_t step = 0;  // The latest that counts in `loss`.
  } unreported;
  double step_weight = 0;
};

// The double that prints with the few digits that `value` needs.
double WithShortestDigits(float value);

}  // namespace ddp::runtime
