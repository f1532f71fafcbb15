#pragma once

#include "worker/runtime/comm/process_group.h"

// Collectives for messages whose size only the sender knows. Each of `ranks` must make the call.

namespace ddp::runtime {

// Returns each rank's `own`, in the order of `ranks`.
absl::StatusOr<std::vector<std::string>> AllGather(ProcessGroup& group, std::span<const int> ranks,
                                                   const std::string& own);
// The same for the first of `ranks`. The others get nothing.
absl::StatusOr<std::vector<std::string>> Gather(ProcessGroup& group, std::span<const int> ranks,
                                                const std::string& own);
// Returns the first rank's `own`.
absl::StatusOr<std::string> Broadcast(ProcessGroup& group, std::span<const int> ranks,
                                      const std::string& own);
// Among all ranks.
absl::Status Barrier(ProcessGroup& group);

}  // namespace ddp::runtime
