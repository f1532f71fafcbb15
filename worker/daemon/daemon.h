#pragma once

#include "common/base/status.h"
#include "worker/daemon/options.h"

namespace ddp {

// Serves the coordinator, dialling again whenever the connection ends, until a stop signal.
absl::Status RunDaemon(const WorkerOptions& options);

}  // namespace ddp
