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

  static absl::StatusOr<std::unique_ptr<Replica>> Create(Device& device, const Workload& workload,
                                                         const Membership& membership);

  Replica(Device& device, const Workload& workload) : device_(device), workload_(workload) {}

  const Pass& PassFor(Phase phase, int64_t batch) const { return passes_.at({phase, batch}); }

  absl::StatusOr<std::vector<float>> ReadWeights();

 private:
  using Key = std::pair<Phase, int64_t>;

  int64_t weights_size() const { return std::ssize(workload_.model.initial_weights()); }

  using Passes = std::map<Key, Pass>;

  // Takes as many streams as fit in memory. Their number changes no result.
  absl::Status Plan(const Membership& membership);
  absl::StatusOr<Passes> PlanPasses(const Membership& membership, int64_t micro_batch, int streams);
  absl::StatusOr<Pass> PlanPass(Phase phase, StepRecipe recipe);
  absl::StatusOr<const Program*> ProgramFor(Phase phase, int64_t samples);
  absl::Status OutOfMemory(const Membership& membership, int64_t needed, int64_t free);

  Device& device_;
  const Workload& workload_;
  std::map<Phase, std::unique_ptr<Feed>> feeds_;
  std::map<Key, std::unique_ptr<Program>> programs_;
  Passes passes_;
};

}  // namespace ddp
