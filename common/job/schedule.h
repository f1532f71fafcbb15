#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/base/range.h"
#include "common/base/status.h"

namespace ddp {

namespace v1 {
class JobSpec;
}

// How a batch is cut into micro-batches, and who computes which.
struct BatchSplit {
  int64_t samples = 0;
  int64_t micro_batch = 0;

  int64_t micro_batches() const { return DivideUp(samples, micro_batch); }
  // Positions within the batch.
  Range SamplesOf(int64_t number) const { return Piece({0, samples}, micro_batch, number); }
  Range SamplesOf(Range run) const {
    return {std::min(run.first * micro_batch, samples), std::min(run.end * micro_batch, samples)};
  }
  // Contiguous runs that finish soonest, for ranks that take `costs` for one micro-batch.
  std::vector<Range> ShareOut(const std::vector<double>& costs) const;
};

// One step: a run of positions in one epoch's order. Steps and epochs count from 0.
struct StepPlan {
  int64_t epoch = 0;
  Range positions;
};

// Which samples each step of a job trains on. It knows nothing of workers.
class Schedule {
 public:
  // `spec` has passed CheckJob.
  static absl::StatusOr<Schedule> Create(const v1::JobSpec& spec, int64_t samples);

  int64_t steps_per_epoch() const { return DivideUp(used_samples_, global_batch_); }
  int64_t total_steps() const { return total_steps_; }

  StepPlan Plan(int64_t step) const;

  // Trained on in the first `steps` steps.
  int64_t SamplesIn(int64_t steps) const {
    return steps / steps_per_epoch() * used_samples_ + steps % steps_per_epoch() * global_batch_;
  }

  // Fills `samples` with the sample numbers at `first_position` and after.
  void SamplesAt(int64_t epoch, int64_t first_position, std::span<int64_t> samples) const;

 private:
  int64_t samples_ = 0;
  int64_t used_samples_ = 0;
  int64_t global_batch_ = 0;
  int64_t total_steps_ = 0;
  uint64_t seed_ = 0;
  bool shuffle_ = false;
};

// The micro-batch of a job that states none. `uses_per_weight` is the model's multiply-adds for
// one sample, divided by its number of weights.
int64_t DefaultMicroBatch(int64_t global_batch, double uses_per_weight, bool has_batch_norm);

}  // namespace ddp
