#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "worker/engine/data/loader.h"
#include "worker/engine/parallel/state_shard.h"
#include "worker/engine/parallel/step_planner.h"
#include "worker/engine/train/eval_metrics.h"

namespace ddp::engine {

// One rank's part of the model on its device, with a routine for each size of batch that the job
// will meet. The device and the workload must outlive it.
class StepExecutor {
 public:
  // It starts with the model's own weights.
  StepExecutor(Device& device, const Workload& workload) : device_(device), workload_(workload) {}

  // Takes a place among `ranks`. Every rank must call it with the same strategy. What it owned
  // waits on the host until PlaceValues, even if this fails.
  absl::Status TakePlace(int rank, int ranks, Strategy strategy = {});
  // Builds the routines anew, for ranks that take `costs` for a micro-batch.
  absl::Status Rebalance(const std::vector<double>& costs);
  absl::StatusOr<bool> Fits(const std::vector<double>& costs);
  const ShardingPlan& sharding() const { return planner_->sharding(); }
  int64_t planned_bytes() const { return reserved_ * int64_t{sizeof(float)}; }
  // What is left for a layout, once the data has its room.
  absl::StatusOr<int64_t> UsableBytes();

  // Queues this rank's part of a training step, and returns how many samples that has.
  absl::StatusOr<int64_t> LaunchStep(int64_t step);
  // Goes through all of a phase's data with the other ranks. Batches are split and summed as in
  // training, so the result is as exact. `after_batch` gets its samples, and may end it.
  absl::StatusOr<EvalMetrics> Evaluate(Phase phase,
                                       const std::function<absl::Status(Range)>& after_batch);
  // What the latest batch, of this size, summed up to before its BatchStats.
  absl::StatusOr<std::vector<float>> ReadSums(Phase phase, int64_t batch);

  // Since the previous call.
  DeviceTimes TakeTimes();

  // Which of a TrainingState's values it has. None if it has only the model's own weights.
  std::vector<Range> Has() const;
  absl::StatusOr<StateShard> ReadPieces();
  // The first `count` values, with the initial ones for what it does not have.
  absl::StatusOr<std::vector<float>> ReadValues(int64_t count);
  // Those that it owns reach the device at PlaceValues.
  void SetPieces(StateShard pieces) { parked_ = std::move(pieces); }
  absl::Status PlaceValues();
  std::vector<float> InitialValues(int64_t count) const;

  // The digest of one micro-batch's gradient, computed by this rank alone. Needs `verify`.
  absl::StatusOr<std::string> Audit(std::vector<int64_t> samples);
  int64_t audit_size() const { return std::min(workload_.micro_batch, workload_.train().size()); }

  // These three move bytes through the device's own links. Sizes are multiples of four.
  // Fills the other ranks' equal parts of `all`.
  absl::Status AllGather(std::span<std::byte> all);
  // From one rank to some others. The rest need not call it.
  absl::Status Spread(int from, const std::vector<int>& to, std::span<std::byte> data);
  // Fills `own` with what this rank `needs`. Both lists are by rank, and the same on all.
  absl::Status Redistribute(const std::vector<std::vector<Range>>& has,
                            const std::vector<std::vector<Range>>& needs, StateShard& own);

 private:
  using Key = StepPlanner::Key;
  struct Supply {
    std::unique_ptr<Loader> loader;
    std::unique_ptr<Feed> feed;
  };

  const RankShard& shard() const { return sharding().ShardOf(rank_); }
  Address staging() const { return shard().end; }
  absl::Status OpenFeeds();
  absl::Status Park();
  absl::Status Arrange(const std::vector<double>& costs);
  // From where the values are now.
  absl::Status Read(Range range, std::span<float> values);

  Batch TrainingBatch(int64_t step) const;
  Batch BatchAt(Phase phase, Range positions) const;
  // `next` gives the batch to prepare meanwhile, if there is one.
  absl::Status Launch(Key key, const Batch& batch, const StepValues& values,
                      const std::function<Batch()>& next);

  Device& device_;
  const Workload& workload_;
  int rank_ = 0;
  // The values, while the device does not hold them.
  StateShard parked_;
  bool placed_ = false;  // Whether it does.
  Address reserved_ = 0;
  std::map<Phase, Supply> supplies_;
  std::optional<StepPlanner> planner_;
  StepPlanner::Passes passes_;
  std::map<Key, std::unique_ptr<Executable>> executables_;

  double load_seconds_ = 0;
};

}  // namespace ddp::engine
