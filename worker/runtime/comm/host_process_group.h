#pragma once

#include <memory>

#include "worker/runtime/comm/process_group.h"

namespace ddp::runtime {

// Connects through shared memory within a host, and over TCP between hosts. Every rank must call
// it.
absl::StatusOr<std::unique_ptr<ProcessGroup>> JoinHostProcessGroup(const Membership& membership);

}  // namespace ddp::runtime
