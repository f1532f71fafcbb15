#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "common/job_check.h"
#include "worker/data/loader.h"
#include "worker/device/device.h"
#include "worker/train/score.h"
#include "worker/train/step_script.h"
#include "worker/train/workload.h"

namespace ddp {

// One rank's copy of the model on its device, with a routine for each size of batch that the job
// will meet. The device and the workload must outlive it.
class Replica {
 public:
  // It starts with the model's own weights.
  Replica(Device& device, const Workload& workload) : device_(device), workload_(workload) {}

  // Builds the routines for ranks that take `costs` for a micro-batch. Every rank must call it with
  // the same costs. The values survive it, even if it fails.
  absl::Status Arrange(int rank, const std::vector<double>& costs);

  // Queues this rank's part of a training step, and returns how many samples that has.
  absl::StatusOr<int64_t> LaunchStep(int64_t step);
  // Goes through all of a phase's data with the other ranks. Batches are split and summed as in
  // training, so the result is as exact. `after_batch` gets its samples, and may end it.
  absl::StatusOr<Score> Evaluate(Phase phase,
                                 const std::function<absl::Status(Range)>& after_batch);
  // What the latest batch, of this size, summed up to before its Totals.
  absl::StatusOr<std::vector<float>> ReadSums(Phase phase, int64_t batch);

  // Since the previous call.
  DeviceTimes TakeTimes();

  // As in TrainingState.
  absl::StatusOr<std::vector<float>> ReadValues();
  absl::StatusOr<std::vector<float>> ReadWeights();
  // They reach the device at the next Arrange or PlaceValues. The weights alone will do too.
  void SetValues(std::vector<float> values) { parked_ = std::move(values); }
  absl::Status PlaceValues();
  std::vector<float> InitialValues() const;

  // The digest of one micro-batch's gradient, computed by this rank alone. Needs `verify`.
  absl::StatusOr<std::string> Audit(std::vector<int64_t> samples);
  int64_t audit_size() const { return std::min(workload_.micro_batch, workload_.train().size()); }

  // These two move bytes through the device's own links. Sizes are multiples of four.
  // Fills the other ranks' equal parts of `all`.
  absl::Status AllGather(std::span<std::byte> all);
  // From one rank to some others. The rest need not call it.
  absl::Status Spread(int from, const std::vector<int>& to, std::span<std::byte> data);

 private:
  struct Pass {
    Range share;  // This rank's positions within the batch.
    Script script;
    std::unique_ptr<Routine> routine;
  };
  struct Supply {
    std::unique_ptr<Loader> loader;
    std::unique_ptr<Feed> feed;
  };
  struct Compiled {
    std::unique_ptr<Program> program;
    int64_t sums_size = 0;
  };
  using Key = std::pair<Phase, int64_t>;
  using Passes = std::map<Key, Pass>;

  // Device memory holds the values, the parcel in which the host's bytes travel, and then the
  // scripts' scratch.
  static constexpr Address kWeights = 0;
  static constexpr int64_t kParcelFloats = 32 * int64_t{kMostWorkers};
  // The audit's place among the passes; no batch has this size.
  static constexpr Key kAudit = {Phase::kTrain, 0};

  Address parcel() const { return workload_.state_size(); }
  absl::Status OpenFeeds();
  // Takes as many streams as fit in memory. Their number changes no result.
  absl::Status Plan();
  absl::StatusOr<Passes> PlanPasses(int64_t micro_batch, int streams);
  absl::StatusOr<Pass> PlanPass(Phase phase, StepRecipe recipe);
  absl::Status OutOfMemory(int64_t needed, int64_t free);

  Batch TrainingBatch(int64_t step) const;
  Batch BatchAt(Phase phase, Range positions) const;
  // `next` gives the batch to prepare meanwhile, if there is one.
  absl::Status Launch(Key key, const Batch& batch, const StepValues& values,
                      const std::function<Batch()>& next);

  absl::StatusOr<const Compiled*> ProgramFor(Phase phase, int64_t samples);

  Device& device_;
  const Workload& workload_;
  int rank_ = 0;
  std::vector<double> costs_;
  // The values, while the device does not hold them.
  std::vector<float> parked_;
  Address reserved_ = 0;
  std::map<Phase, Supply> supplies_;
  std::map<Key, Compiled> programs_;
  Passes passes_;

  double load_seconds_ = 0;
};

}  // namespace ddp
