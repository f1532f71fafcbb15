#pragma once

#include <array>
#include <optional>
#include <vector>

#include "common/job/schedule.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/engine/backend/device.h"

// A few times a second, at a step that all know, the ranks tell each other an Answer. Each then
// draws the same conclusions from the same answers, without the coordinator.

namespace ddp::engine {

struct Answer {
  DeviceTimes times;  // Since the previous roll call.
  int64_t samples = 0;
  // Of the state and the audited gradients. Zeros unless this roll call is a check.
  std::array<char, 32> digest = {};
  // Rank 0's decide.
  int64_t steps_to_next = 0;
  int64_t next_is_check = 0;
  // As in RankTimes.
  int64_t planned_bytes = 0;
  int64_t optimizer_bytes = 0;
  int64_t peak_resident_bytes = 0;
};

// Empty if all digests agree. Otherwise it names those who differ from a majority, if there is one.
std::optional<v1::Dispute> FindDispute(const std::vector<Answer>& answers);

// Moves micro-batches from slow ranks to fast ones.
class Balance {
 public:
  // With `stages`, micro-batches stay where they are.
  Balance(BatchSplit full_batch, int ranks, int stages);

  // What the routines should be arranged for.
  const std::vector<double>& costs() const { return costs_; }

  // Returns whether the costs changed.
  bool Observe(const std::vector<Answer>& answers);

  // Goes back to the costs before the latest change, for good.
  void Freeze();

  const v1::AllRankTimes& times() const { return times_; }

 private:
  double StepTime(const std::vector<double>& costs) const;

  BatchSplit split_;
  int stages_;
  bool frozen_;
  std::vector<double> costs_;
  std::vector<double> earlier_costs_;
  std::vector<double> measured_;  // Seconds a sample, smoothed. 0 until it is known.
  v1::AllRankTimes times_;
};

}  // namespace ddp::engine
