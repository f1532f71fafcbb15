#pragma once

#include <string>

#include "common/net/endpoint.h"

namespace ddp {

// How to reach a coordinator, as flags say it.
struct CoordinatorAccess {
  std::string address = DefaultCoordinator();
  std::string ca_file;
  std::string token_file;
};

// The same, with the files read. A token travels only over TLS.
struct Route {
  static absl::StatusOr<Route> To(const CoordinatorAccess& access);

  bool uses_tls() const { return !ca.empty() || !token.empty(); }

  // What to check, given gRPC's words for a connection that failed. Empty if nothing listens.
  std::string Diagnose(absl::string_view failure) const;

  Endpoint endpoint;
  std::string ca;  // Empty for the system's.
  std::string token;
};

}  // namespace ddp
