#pragma once

#include "worker/engine/parallel/step_planner.h"

namespace ddp::engine {

// What a device may plan with: what it has free, within the job's `memory_limit`.
absl::StatusOr<int64_t> UsableBytes(Device& device, const v1::JobSpec& spec);

// Fits strategies into the workers' memory. It times nothing, and takes no memory.
class StrategyChooser {
 public:
  struct Choice {
    Strategy strategy;
    int64_t bytes = 0;
    std::string reason;  // Only for `auto`.
  };

  // Each of the ranks has `free` bytes.
  StrategyChooser(Device& device, const Workload& workload, int ranks, int64_t free)
      : device_(device), workload_(workload), ranks_(ranks), free_(free) {}

  // The job's own strategy, or the best for `auto`. It is an error if that does not fit.
  absl::StatusOr<Choice> Choose() const;
  absl::StatusOr<Choice> ChooseFreely() const;
  // The form of this kind that fits, or else the one that needs least.
  absl::StatusOr<Choice> Fit(Strategy::Kind kind) const;
  // With the numbers, and the nearest plan that works.
  absl::Status OutOfMemory(int64_t needed) const;

 private:
  absl::StatusOr<Choice> Measure(Strategy strategy) const;
  std::string OtherStrategy() const;

  Device& device_;
  const Workload& workload_;
  int ranks_;
  int64_t free_;
  int64_t micro_batch_ = workload_.micro_batch;
};

}  // namespace ddp::engine
