#pragma once

#include "coordinator/host/cluster_host.h"
#include "coordinator/rpc/rpc_guard.h"
#include "coordinator/store/artifact_store.h"

namespace ddp::coordinator {

// What the gRPC services share.
struct Backend {
  ClusterHost& cluster_host;
  Authorizer& authorizer;
  ArtifactStore& artifacts;
  std::string state_path;  // Empty if it keeps none.
  StreamPool watchers{authorizer, "watchers", 200};
  // Apart, so that users cannot keep models from the workers.
  StreamPool user_transfers{authorizer, "uploads and downloads", 16};
  StreamPool worker_transfers{authorizer, "transfers with workers", 32};
};

}  // namespace ddp::coordinator
