#pragma once

#include "common/base/stopwatch.h"
#include "worker/engine/train/evaluator.h"
#include "worker/runtime/elastic/load_balancer.h"

namespace ddp::engine {

// DataLoss, if a data file has been written to. What was computed since the previous call is then
// in doubt.
absl::Status CheckDataIsUnchanged();

// What the ranks do together between steps, a few times a second: validate, compare their states,
// write a checkpoint, and balance the load. They exchange one RankReport each, and all draw the
// same conclusions from those, without the coordinator.
class SyncPoint {
 public:
  SyncPoint(const Workload& workload, Device& device, StepExecutor& executor, EngineState& state,
            Evaluator& evaluator, runtime::ElasticSession& session)
      : workload_(workload),
        device_(device),
        executor_(executor),
        state_(state),
        evaluator_(evaluator),
        session_(session) {}

  // Call it once the ranks have recovered.
  void BeginGeneration();

  // Returns the step of the next one. If the ranks' states differ, they go back to the last one on
  // which they agreed, and the generation ends with PeerLost. Cancelled means that this rank's
  // shard is safe, and that it is to leave.
  absl::StatusOr<int64_t> Meet();

 private:
  using Reports = std::vector<v1::RankReport>;

  int64_t recent_steps() const { return state_.steps() - previous_step_; }
  // A job for one worker has nobody to disagree with, so it spares itself the copies.
  bool IsSolitary() const;

  v1::RankReport ReportWork();
  // Begins a checkpoint, if the state is sharded and every rank can write its part.
  absl::StatusOr<bool> SaveInShards();
  absl::StatusOr<std::string> DigestWithAudits(std::span<const std::byte> state);
  absl::Status RollBackIfDiverged(const Reports& reports);
  absl::Status Accept(const std::shared_ptr<const TrainingState>& whole, bool at_milestone);
  absl::Status SeeLeaversOff(const Reports& reports);
  absl::Status Balance(const Reports& reports);
  int64_t ScheduleNext(const v1::RankReport& leader);

  const Workload& workload_;
  Device& device_;
  StepExecutor& executor_;
  EngineState& state_;
  Evaluator& evaluator_;
  runtime::ElasticSession& session_;

  runtime::ShardCheckpointWriter shards_{session_};
  std::optional<runtime::LoadBalancer> balancer_;
  Stopwatch since_check_;
  Stopwatch since_copy_;
  Stopwatch since_data_check_;
  Stopwatch since_previous_;
  int64_t previous_step_ = 0;
  bool check_is_due_ = false;
  bool copy_is_due_ = false;
  bool someone_has_notice_ = false;
};

}  // namespace ddp::engine
