#pragma once

#include "ddp/v1/cluster.pb.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine {

// What this process can say of its device. A CPU first trains a few small networks, and gets a
// fingerprint of its own if they do not come out as its numerics version promises.
absl::StatusOr<v1::Device> ProbeDevice(Device& device);

}  // namespace ddp::engine
