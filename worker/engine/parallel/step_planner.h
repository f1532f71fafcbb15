#pragma once

#include "worker/engine/parallel/sharding_plan.h"

namespace ddp::engine {

// The command lists of any rank of a ShardingPlan, for one device. It takes no device memory but
// the programs'. That memory begins with the rank's shard, and the lists' scratch follows.
class StepPlanner {
 public:
  using Key = std::pair<Phase, int64_t>;  // With a batch's size.
  struct Pass {
    Range share;  // The rank's positions within the batch.
    CommandList list;
  };
  using Passes = std::map<Key, Pass>;

  // The audit's place among the passes; no batch has this size.
  static constexpr Key kAudit = {Phase::kTrain, 0};

  StepPlanner(Device& device, const Workload& workload, ShardingPlan sharding)
      : device_(device), workload_(workload), sharding_(std::move(sharding)) {}

  const ShardingPlan& sharding() const { return sharding_; }

  // From one plan without stages to another, which has the same programs.
  void Resize(ShardingPlan sharding) { sharding_ = std::move(sharding); }

  // By rank, a number for its host. Until then, all share one.
  void SetHosts(std::vector<int> hosts) { hosts_ = std::move(hosts); }

  // Their feeds and communicators are still to be set.
  absl::StatusOr<Passes> Plan(int rank, const std::vector<double>& costs, int streams,
                              bool packs_weights = false);
  // With packed weights if they fit in `bytes` beside `streams`. Otherwise with as many streams as
  // fit, or else with one.
  absl::StatusOr<Passes> PlanWithin(int64_t bytes, int rank, const std::vector<double>& costs,
                                    int streams);
  // What the rank that needs most needs at least.
  absl::StatusOr<int64_t> LeastBytes();

  static int64_t BytesFor(const Passes& passes);

 private:
  struct Compiled {
    std::unique_ptr<Program> program;
    Ports ports;
    int64_t sums_size = 0;
  };

  absl::StatusOr<Pass> PlanPass(int rank, Phase phase, StepRecipe recipe);

  Device& device_;
  const Workload& workload_;
  ShardingPlan sharding_;
  std::vector<int> hosts_;
  std::map<std::tuple<int, Phase, int64_t>, Compiled> programs_;  // By stage, and micro-batch size.
};

}  // namespace ddp::engine
