#pragma once

#include <memory>

#include "worker/engine/backend/device.h"

namespace ddp::engine::cuda {

// `identity` has the GPU's kind, description and fingerprint.
absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index, int architecture,
                                                       DeviceTraits identity);

}  // namespace ddp::engine::cuda
