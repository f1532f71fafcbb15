#pragma once

#include <map>
#include <optional>

#include "worker/engine/graph/stages.h"
#include "worker/engine/parallel/step_builder.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {

// How ranks share a job's state. It changes speed and memory, and no result.
struct Strategy {
  enum Kind { kDdp, kSharded, kDataParallel, kModelParallel };

  // As TrainingPlan has it.
  std::string Name() const;

  Kind kind = kDdp;
  int stages = 1;
  bool by_memory = false;  // Whether stages are made even in memory, and not in work.
};

// Some of the state's values, and where a rank keeps them.
struct PlacedRange {
  Range values;
  FloatPtr address;
};

// A rank's device memory begins with these.
struct RankShard {
  // As merged ranges of the state.
  std::vector<Range> OwnedValues() const;

  std::vector<PlacedRange> weights;  // All that it reads.
  std::vector<PlacedRange> owned;    // The weights that it updates, and their optimizer's vectors.
  int64_t gradient_size = 0;         // Its sums are laid out like this many floats of its weights.
  int64_t optimizer_size = 0;
  std::optional<Update> update;
  std::vector<Range> chunks;  // The numbers of the update's chunks, among all.
  FloatPtr end;
};

// Who holds and computes what. Every rank works out the same.
class ShardingPlan {
 public:
  // The workload must outlive it. It may have fewer stages than asked for.
  static absl::StatusOr<ShardingPlan> Make(const Workload& workload, Strategy strategy, int ranks,
                                           int64_t micro_batch);

  const Strategy& strategy() const { return strategy_; }
  int ranks() const { return ranks_; }
  int64_t micro_batch() const { return micro_batch_; }
  // Whether every rank has all of the state.
  bool is_whole() const { return strategy_.kind == Strategy::kDdp; }
  bool is_staged() const { return strategy_.kind == Strategy::kModelParallel; }
  int replicas() const { return ranks_ / strategy_.stages; }
  // Ranks that are left over have the stage after the last, and nothing to do.
  int StageOf(int rank) const { return std::min(rank / replicas(), strategy_.stages); }

  const RankShard& ShardOf(int rank) const {
    return shards_[is_whole() || is_staged() ? StageOf(rank) : rank];
  }
  // Each stage's first parameter.
  std::vector<std::string> StageStarts() const;

  // What `rank` runs for a micro-batch of this size.
  absl::StatusOr<std::pair<Graph, Ports>> GraphFor(int rank, Phase phase, int64_t samples) const;
  // A recipe with all that this plan decides. `costs` are the ranks', for a micro-batch.
  StepRecipe RecipeFor(int rank, Phase phase, int64_t batch,
                       const std::vector<double>& costs) const;

 private:
  void HoldSlices(const std::vector<Range>& chunk_runs);
  void HoldStages();
  void Own(RankShard& shard, const std::vector<PlacedRange>& weights) const;
  ShardTraffic TrafficFor(int rank, Phase phase) const;

  const Workload* workload_ = nullptr;
  Strategy strategy_;
  int ranks_ = 1;
  int64_t micro_batch_ = 0;
  std::vector<RankShard> shards_;  // By stage, or by rank where the state is cut into slices.
  WeightStages owners_;
  std::map<std::pair<Phase, int64_t>, StagedGraph> graphs_;
};

}  // namespace ddp::engine
