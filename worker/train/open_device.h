#pragma once

#include <memory>
#include <string>

#include "worker/device/device.h"

namespace ddp {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int threads);

// The device's numerics fingerprint, with this build of the engine.
std::string FullFingerprint(const Device& device);

}  // namespace ddp
