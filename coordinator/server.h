#pragma once

#include <string>

#include "common/status.h"

namespace ddp {

// ddp-coordinator's flags.
struct CoordinatorOptions {
  std::string listen;
  std::string http;
  std::string state;
  double heartbeat_timeout = 10;
};

// Serves until a stop signal. Once it listens, it prints its addresses to standard output as one
// line of JSON.
absl::Status RunCoordinator(const CoordinatorOptions& options);

}  // namespace ddp
