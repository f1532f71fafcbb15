#pragma once

#include <map>
#include <memory>
#include <vector>

#include "worker/device/device.h"
#include "worker/train/step_script.h"
#include "worker/train/workload.h"

namespace ddp {

// One rank's copy of the model on its device, with a routine for each size of batch that the job
// will meet. The device and the workload must outlive it.
class Replica {
 public:
  struct Pass {
    Range share;  // This rank's positions within the batch.
    Script script;
    std::unique_ptr<Routine> routine;
  };

  // It starts with the model's own weights.
  Replica(Device& device, const Workload& workload);

  // Builds the routines for ranks that take `costs` for a micro-batch. Every rank must call it with
  // the same costs. The values survive it, even if it fails.
  absl::Status Arrange(int rank, const std::vector<double>& costs);

  const Pass& PassFor(Phase phase, int64_t batch) const { return passes_.at({phase, batch}); }

  // As in TrainingState.
  absl::StatusOr<std::vector<float>> ReadValues();
  // They reach the device at the next Arrange or PlaceValues.
  void SetValues(std::vector<float> values) { parked_ = std::move(values); }
  absl::Status PlaceValues();
  std::vector<float> InitialValues() const;

  // The digest of one micro-batch's gradient, computed by this rank alone. Needs `verify`.
  absl::StatusOr<std::string> Audit(std::span<const int64_t> samples);
  int64_t audit_size() const { return std::min(workload_.micro_batch, workload_.train.size()); }

  // These two move bytes through the device's own links. Sizes are multiples of four.
  // Fills the other ranks' equal parts of `all`.
  absl::Status AllGather(std::span<std::byte> all);
  // From one rank to some others. The rest need not call it.
  absl::Status Spread(int from, const std::vector<int>& to, std::span<std::byte> data);

 private:
  using Key = std::pair<Phase, int64_t>;
  using Passes = std::map<Key, Pass>;

  int64_t weights_size() const { return std::ssize(workload_.model.initial_weights()); }
  Address parcel() const { return 2 * weights_size(); }

  absl::Status OpenFeeds();
  // Takes as many streams as fit in memory. Their number changes no result.
  absl::Status Plan();
  absl::StatusOr<Passes> PlanPasses(int64_t micro_batch, int streams);
  absl::StatusOr<Pass> PlanPass(Phase phase, StepRecipe recipe);
  absl::StatusOr<const Program*> ProgramFor(Phase phase, int64_t samples);
  absl::Status OutOfMemory(int64_t needed, int64_t free);

  Device& device_;
  const Workload& workload_;
  int rank_ = 0;
  std::vector<double> costs_;
  // The values, while the device does not hold them.
  std::vector<float> parked_;
  Address reserved_ = 0;
  std::map<Phase, std::unique_ptr<Feed>> feeds_;
  std::map<Key, std::unique_ptr<Program>> programs_;
  Passes passes_;
};

}  // namespace ddp
