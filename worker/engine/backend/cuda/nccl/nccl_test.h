#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp::engine::cuda {

// Makes every NCCL call of a job on one GPU, whose only peer is itself: transfers, all-reduces and
// tokens in a warm-up and in a replayed graph, an abort with a launch in flight, and a new
// communicator after it. Returns a line for people.
absl::StatusOr<std::string> TestNccl(int index);

}  // namespace ddp::engine::cuda
