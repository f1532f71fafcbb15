#pragma once

#include <string>

#include "common/status.h"

namespace ddp {

// Does what the worker daemon on kTrainerControlFd says, and ends the process. It returns only if
// there is no daemon.
absl::Status TrainForDaemon(const std::string& device_name);

}  // namespace ddp
