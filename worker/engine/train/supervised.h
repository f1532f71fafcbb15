#pragma once

#include <string>

#include "ddp/v1/cluster.pb.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine {

using Prober = absl::StatusOr<v1::Device> (*)(Device&);

// Does what the worker daemon on kTrainerControlFd says, and ends the process. It returns only if
// there is no daemon.
absl::Status TrainForDaemon(const std::string& device_name, Prober probe);

}  // namespace ddp::engine
