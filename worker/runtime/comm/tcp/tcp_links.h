#pragma once

#include <vector>

#include "common/os/files.h"
#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

// Connects this rank to each rank on another host. The result is by rank, and does not block.
//
// Each end proves its membership with a secret for this pair and generation, which came by mail.
// A stranger who connects is dropped, and delays nobody.
absl::StatusOr<std::vector<UniqueFd>> ConnectToOtherHosts(const Membership& membership);

// From errno.
absl::Status ErrorOfLink(int peer);

// Whether a packet awaits its acknowledgement, and none has come for that long.
bool IsUnacknowledged(const UniqueFd& link, double seconds);

}  // namespace ddp::runtime
