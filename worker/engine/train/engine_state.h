#pragma once

#include "worker/engine/train/step_executor.h"
#include "worker/engine/train/training_state.h"
#include "worker/runtime/elastic/shard_checkpoint.h"

namespace ddp::engine {

// One rank's TrainingState, whose values are with its StepExecutor, as the runtime sees it.
class EngineState : public runtime::TrainState {
 public:
  EngineState(const Workload& workload, StepExecutor& executor, runtime::ElasticSession& session)
      : workload_(workload), executor_(executor), session_(session) {}

  // All but the values.
  TrainingState& progress() { return progress_; }
  int64_t steps() const { return progress_.steps(); }
  bool IsFinished() const;
  // Since the previous call. Whatever is not to count as training ends with one.
  double TakeStepSeconds() { return std::exchange(since_step_, {}).Seconds(); }

  // By rank, the bytes that the executor's ShardingPlan gives it.
  runtime::ShardMap Owners() const;
  bool HasAllValues() const { return Without(ShardedRanges(), executor_.state().Has()).empty(); }
  // The first `count` values, on rank 0 or on all. Every rank must call it.
  absl::StatusOr<std::vector<float>> GatherValues(int64_t count, bool everywhere);
  std::shared_ptr<const TrainingState> WithValues(std::vector<float> values) const;
  void SaveCheckpoint(const std::shared_ptr<const TrainingState>& whole);
  // Every rank must call it.
  absl::Status BeginCheckpointInShards(runtime::ShardCheckpointWriter& writer);
  absl::Status CheckFinite(const Parameter& parameter, std::span<const float> values) const;

  // The latest state on which all ranks agreed, if it is kept.
  const std::shared_ptr<const TrainingState>& verified() const { return verified_; }
  void set_verified(std::shared_ptr<const TrainingState> whole) { verified_ = std::move(whole); }
  // Goes back to that.
  void RollBack();

  v1::StateOffer Offer() const override;
  absl::Status Restart(const runtime::SavedState* checkpoint) override;
  absl::StatusOr<runtime::SavedState> SaveReplicated() override;
  std::vector<Range> ShardedRanges() const override;
  absl::Status ReadShard(Range range, std::span<std::byte> into) override {
    return executor_.state().Read(range, into);
  }
  absl::Status Adopt(Delivery delivery) override;

 private:
  const std::string& fingerprint() const { return session_.settings().fingerprint; }
  TrainingState InitialState() const;
  void Become(TrainingState whole, int64_t rollbacks);

  const Workload& workload_;
  StepExecutor& executor_;
  runtime::ElasticSession& session_;
  TrainingState progress_;
  int64_t rollbacks_ = 0;
  Stopwatch since_step_;
  std::shared_ptr<const TrainingState> verified_;
};

}  // namespace ddp::engine
