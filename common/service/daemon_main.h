#pragma once

#include <functional>

#include "common/base/status.h"

namespace CLI {
class App;
}

namespace ddp {

// Adds the flags that both daemons have, reads the command line and the settings, sets up signals
// and logging to standard error, calls `run`, and returns the exit status.
int DaemonMain(CLI::App& app, int argc, char** argv, const std::function<absl::Status()>& run);

}  // namespace ddp
