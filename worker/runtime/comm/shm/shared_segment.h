#pragma once

#include "common/os/pages.h"
#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

// Gives a host's ranks the same zeroed memory. Every one of them must call it.
//
// The memory has no name: it cannot outlive its processes, and /dev/shm's size does not limit it.
// The host's first rank passes its descriptor over an abstract Unix socket, to those who show the
// secret that it mailed them.
absl::StatusOr<Pages> ShareSegment(const Membership& membership, int64_t bytes);

}  // namespace ddp::runtime
