#pragma once

#include <memory>

#include "worker/engine/backend/device.h"

namespace ddp::engine {

// The calling thread becomes one of the `threads`, and must be the one that uses the device.
// DDP_CPU_ISA in the environment chooses an instruction set other than the best.
absl::StatusOr<std::unique_ptr<Device>> OpenCpuDevice(int threads);

}  // namespace ddp::engine
