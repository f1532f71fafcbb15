#pragma once

#include "worker/runtime/comm/process_group.h"

namespace ddp::runtime {

// One subtree's sum: an array for each tensor, wherever its owner put it in host memory.
template <typename T>
using Arrays = std::vector<std::span<T>>;

// Carries out a ReducePlan among `ranks`, and multiplies each array by its factor. `shares` has
// each one's run of leaves, and `sums` those of this rank's RootsOf its run, which are used up. The
// result replaces sums[0]; a rank without leaves brings one for that.
template <typename T>
absl::Status AllReduce(ProcessGroup& group, std::span<const int> ranks,
                       const std::vector<Range>& shares, const std::vector<Arrays<T>>& sums,
                       std::span<const double> factors);

}  // namespace ddp::runtime
