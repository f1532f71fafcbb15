#pragma once

#include <functional>
#include <map>
#include <memory>

#include "worker/engine/parallel/step_planner.h"
#include "worker/engine/train/batch_feeder.h"
#include "worker/engine/train/device_state.h"
#include "worker/engine/train/eval_metrics.h"

namespace ddp::engine {

// Runs one rank's part of each batch on its device. It has an executable for each size of batch
// that the job will meet. The device and the workload must outlive it.
class StepExecutor {
 public:
  // It starts with the model's own weights.
  StepExecutor(Device& device, const Workload& workload)
      : device_(device), workload_(workload), state_(device, workload) {}

  // Needed for more than one rank. Returns how data will travel.
  absl::StatusOr<std::string> Connect(runtime::ProcessGroup& group);
  // Aborts what is in flight. The state is then that of the last step that was collected.
  void Disconnect();

  // Takes a place among `ranks`. Every rank must call it with the same strategy, and then
  // state().Place().
  absl::Status TakePlace(int rank, int ranks, Strategy strategy = {});
  // Shares the micro-batches out anew, among ranks that take `costs` for one.
  absl::Status Rebalance(const std::vector<double>& costs);
  absl::StatusOr<bool> Fits(const std::vector<double>& costs);
  // What is left for the model, once the data has its room.
  absl::StatusOr<int64_t> UsableBytes();

  const ShardingPlan& sharding() const { return planner_->sharding(); }
  DeviceState& state() { return state_; }

  // Trains `steps`, and gives each one's statistics to `finished`, which may end that with an
  // error. So does `over`, with PeerLost.
  absl::Status Train(Range steps, const std::stop_token& over,
                     const std::function<absl::Status(const BatchStats&)>& finished);
  // Goes through all of a phase's data with the other ranks. Batches are split and summed as in
  // training, so the result is as exact. `after_batch` gets its samples, and may end it.
  absl::StatusOr<EvalMetrics> Evaluate(Phase phase,
                                       const std::function<absl::Status(Range)>& after_batch);
  // What the latest batch, of this size, summed up to before its BatchStats.
  absl::StatusOr<std::vector<float>> ReadSums(Phase phase, int64_t batch);

  // The digest of one micro-batch's gradient, computed by this rank alone. Needs `verify`.
  absl::StatusOr<std::string> Audit(std::vector<int64_t> samples);

  struct Work {
    DeviceTimes times;
    int64_t samples = 0;  // That this rank trained on.
  };
  // Since the previous call.
  Work TakeWork();

 private:
  using Key = StepPlanner::Key;

  absl::Status RecordExecutables(const std::vector<double>& costs);
  Batch BatchAt(Phase phase, Range positions) const;
  Batch TrainingBatch(int64_t step) const;
  absl::StatusOr<BatchStats> Collect();
  absl::Status LaunchStep(int64_t step);
  absl::Status Launch(Key key, const Batch& batch, const StepValues& values,
                      const std::function<Batch()>& next);

  Device& device_;
  const Workload& workload_;
  DeviceState state_;
  BatchFeeder feeder_;
  std::optional<StepPlanner> planner_;
  int rank_ = 0;
  std::vector<int> hosts_;
  StepPlanner::Passes passes_;
  std::map<Key, std::unique_ptr<Executable>> executables_;
  std::unique_ptr<Communicator> communicator_;  // Last: it aborts what uses the others.
  int64_t samples_ = 0;
};

}  // namespace ddp::engine
