#pragma once

#include "coordinator/hub.h"
#include "coordinator/parcel_store.h"
#include "coordinator/rpc_guard.h"

namespace ddp {

// What the gRPC services share.
struct Backend {
  Hub& hub;
  Keyring& keyring;
  ParcelStore& parcels;
  StreamPool watchers{keyring, "watchers", 200};
  // Apart, so that users cannot keep models from the workers.
  StreamPool user_transfers{keyring, "uploads and downloads", 16};
  StreamPool worker_transfers{keyring, "transfers with workers", 32};
};

}  // namespace ddp
