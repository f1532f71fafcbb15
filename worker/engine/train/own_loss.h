#pragma once

#include "worker/engine/workload/workload.h"

namespace ddp::engine {

// Workload::Load. With `loss: model`, it also scores a few samples together and in two parts, and
// adds a warning if the parts do not add up to the whole. That takes over the device's memory.
absl::StatusOr<Workload> LoadAndTry(const v1::JobSpec& spec, Device& device);

}  // namespace ddp::engine
