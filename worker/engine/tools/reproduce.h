#pragma once

#include "ddp/v1/model_tools.pb.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine {

// Trains a stretch of a stored run again, and compares the end with what was stored. It writes no
// file. It fails if the model or the data are not the run's.
absl::StatusOr<v1::Reproduction> Reproduce(Device& device, const v1::ReproduceRequest& request);

}  // namespace ddp::engine
