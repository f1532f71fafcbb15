#pragma once

#include <functional>
#include <vector>

#include "worker/runtime/comm/host_process_group.h"

// Collectives among some of a generation's ranks, for arrays that lie wherever their owner put
// them.

namespace ddp::runtime {

struct Party {
  std::vector<int> ranks;
  int own_rank = 0;
  // As HostProcessGroup::Exchange. After an error it must have let go of the buffers.
  std::function<absl::Status(std::span<const PeerBuffer>, std::span<const PeerBuffer>)> exchange;
};

// One subtree's sum: an array for each tensor.
template <typename T>
using Arrays = std::vector<std::span<T>>;

// Finishes the sum's tree, and multiplies each array by its factor. `shares` has each rank's run of
// leaves, and `roots` this rank's RootsOf its run, which are used up. The result replaces roots[0];
// a rank without leaves brings one for that. Each rank works on `chunk` values at a time.
template <typename T>
absl::Status AllReduce(const Party& party, const std::vector<Range>& shares,
                       const std::vector<Arrays<T>>& roots, std::span<const double> factors,
                       int64_t chunk);

// Returns every rank's `own`, in the party's order.
absl::StatusOr<std::vector<std::string>> AllGatherBytes(const Party& party, const std::string& own);

// The party's first rank gives `bytes`, and the others get them.
absl::Status BroadcastBytes(const Party& party, std::string& bytes);

}  // namespace ddp::runtime
