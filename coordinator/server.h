#pragma once

#include <string>

#include "common/base/status.h"

namespace ddp::coordinator {

// ddp-coordinator's flags.
struct CoordinatorOptions {
  std::string listen;
  std::string http;
  std::string state;
  double heartbeat_timeout = 10;
  std::string tls_certificate;
  std::string tls_key;
  std::string tokens;
  bool insecure = false;
  double linger = 0;
  int64_t keep_jobs = 10'000;
  double keep_days = 365;
  std::string keep_bytes = "20GB";
};

// Serves until a stop signal. Once it listens, it prints its addresses to standard output as one
// line of JSON.
absl::Status RunCoordinator(const CoordinatorOptions& options);

}  // namespace ddp::coordinator
