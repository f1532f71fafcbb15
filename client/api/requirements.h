#pragma once

#include "client/api/coordinator_client.h"

namespace ddp {

// Pins every version that the job's requirements file leads to, so that all of its hosts, and those
// that join later, install the same ones.
absl::Status ResolveRequirements(const CoordinatorClient& client, v1::JobSpec& spec);

}  // namespace ddp
