#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp::engine {

// Does what the worker daemon on kTrainerControlFd says, and ends the process. It returns only if
// there is no daemon.
absl::Status TrainForDaemon(const std::string& device_name);

}  // namespace ddp::engine
