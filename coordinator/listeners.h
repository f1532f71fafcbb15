#pragma once

#include <optional>
#include <vector>

#include "common/service/http_server.h"
#include "coordinator/server.h"
#include "ddp/v1/token.pb.h"

namespace ddp::coordinator {

// Where the coordinator listens, and what protects it there.
struct Listeners {
  // Refuses an address that is taken, or that the network could reach unprotected.
  static absl::StatusOr<Listeners> From(const CoordinatorOptions& options);

  Endpoint rpc;
  std::optional<Endpoint> web;
  std::optional<TlsIdentity> tls;
  std::optional<std::vector<v1::StoredToken>> tokens;
};

}  // namespace ddp::coordinator
