#pragma once

#include <map>
#include <optional>

#include "common/schedule.h"
#include "worker/device/device.h"

namespace ddp {

enum class Reduction {
  kExact,
  kRankTotals,  // Each rank adds all that it has, and sends one vector.
  kAllReduce,   // The same, summed by the device's library.
};

struct StepRecipe {
  BatchSplit split;
  int rank = 0;
  std::vector<Range> shares;  // Each rank's micro-batches.
  int streams = 1;            // For micro-batches.
  const Feed* feed = nullptr;
  // By micro-batch size, for every size in this rank's share.
  std::map<int64_t, const Program*> programs;
  // Of the sums, from their end. With several, stream 0 is kept for sums, which then travel while
  // the stages that complete the later parts run.
  std::vector<Range> parts;
  Reduction reduction = Reduction::kExact;
  Address weights = 0;
  // Memory from here on is the script's own while it runs.
  Address scratch = 0;
  // Absent in evaluation. Its sums and samples are filled in.
  std::optional<Update> update;
};

// One rank's commands for one batch: compute its micro-batches, add them in the fixed tree with
// every other rank's, and update the weights.
Script BuildStepScript(const StepRecipe& recipe);

}  // namespace ddp
