#pragma once

#include <map>
#include <optional>

#include "common/job/schedule.h"
#include "worker/engine/backend/device.h"
#include "worker/engine/graph/stages.h"

namespace ddp::engine {

enum class Reduction {
  kExact,
  kRankSums,   // Each rank adds all that it has, and sends one vector.
  kAllReduce,  // The same, summed by the device's library.
};

// A rank's place in a pipeline.
struct Pipeline {
  int previous = -1;  // Ranks.
  int next = -1;
  int later_stages = 0;
  bool trains = false;
  std::map<int64_t, const Ports*> ports;  // By micro-batch size.
};

// What a rank needs from others, and owes them, when it does not hold and update everything.
struct ShardTraffic {
  Exchange weights;  // Before the step, from their owners.
  std::vector<int> stats_to;
  std::optional<int> stats_from;
  // For the gradient's norm. Their addresses count from the first chunk's square.
  int64_t chunks = 0;
  std::vector<SquareSums> own_squares;
  Exchange squares;
};

struct StepRecipe {
  Range own_share() const { return shares[rank]; }
  int64_t sums_size() const { return buckets[0].end; }

  BatchSplit split;
  // These are of the ranks that add up their sums: all, or the replicas of a stage.
  int rank = 0;
  std::vector<Range> shares;  // Each one's micro-batches.
  int first_rank = 0;         // Among all.
  std::vector<int> hosts;     // As ReduceTuning has them.
  // The part of the sums that each one ends up with, besides the BatchStats. All, if this is empty.
  std::vector<Range> slices;
  std::optional<Pipeline> pipeline;
  ShardTraffic traffic;
  int streams = 1;  // For micro-batches.
  const Feed* feed = nullptr;
  // By micro-batch size, for every size in this rank's share.
  std::map<int64_t, const Program*> programs;
  // Of the sums, from their end. With several, stream 0 is kept for sums, which then travel while
  // the later buckets are computed.
  std::vector<Range> buckets;
  int64_t sum_window = 0;  // See DeviceTraits for these two.
  bool adds_to_siblings = false;
  bool packs_weights = false;  // It is faster, and takes more memory.
  Reduction reduction = Reduction::kExact;
  FloatPtr weights;
  // Memory from here on is the list's own while it runs.
  Address scratch;
  // Absent in evaluation. Its samples are filled in, and its sums count from the rank's.
  std::optional<Update> update;
};

// One rank's commands for one batch: compute its micro-batches, add them in the fixed tree with
// every other rank's, and update the weights.
CommandList BuildStep(const StepRecipe& recipe);

}  // namespace ddp::engine
