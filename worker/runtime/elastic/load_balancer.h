#pragma once

#include <vector>

#include "common/job/schedule.h"
#include "ddp/v1/rank.pb.h"
#include "ddp/v1/trainer.pb.h"

namespace ddp::runtime {

// Moves micro-batches from slow ranks to fast ones. Every rank has one, and they agree because they
// see the same reports.
class LoadBalancer {
 public:
  struct Options {
    BatchSplit full_batch;
    int ranks = 1;
    int stages = 1;      // With more than one, micro-batches stay where they are.
    double seconds = 0;  // Of work that it measures before each decision.
  };

  explicit LoadBalancer(const Options& options);

  // Each rank's time for a micro-batch, for BatchSplit::ShareOut.
  const std::vector<double>& costs() const { return costs_; }

  // Returns whether the costs changed.
  bool Observe(std::span<const v1::RankReport> reports);

  // Goes back to the costs before the latest change, for good.
  void Freeze();

  // Since it was made.
  const v1::AllRankTimes& times() const { return times_; }

 private:
  struct Pace {
    double seconds = 0;  // These two since the last decision.
    int64_t samples = 0;
    double smoothed = 0;  // Seconds a sample. 0 until it is known.
  };

  bool Decide();
  double StepTime(const std::vector<double>& costs, const std::vector<double>& paces) const;
  void NoteShares();

  Options options_;
  bool frozen_;
  std::vector<double> costs_;
  std::vector<double> earlier_costs_;
  std::vector<Pace> paces_;
  v1::AllRankTimes times_;
};

}  // namespace ddp::runtime
