#pragma once

#include <functional>

#include "common/status.h"

namespace ddp {

// Sets up signals and logging to standard error, calls `run`, and returns the exit status.
int DaemonMain(bool quiet, const std::function<absl::Status()>& run);

}  // namespace ddp
