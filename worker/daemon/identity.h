#pragma once

#include <string>
#include <vector>

#include "common/status.h"
#include "ddp/v1/worker.pb.h"
#include "worker/daemon/options.h"

namespace ddp {

// Who this worker is, and what it owns.
struct Identity {
  // Takes the device for this process, and asks a trainer to describe it.
  static absl::StatusOr<Identity> Establish(const WorkerOptions& options);

  // Its address is empty unless the user gave one.
  v1::Hello hello;
  std::vector<std::string> trainer_command;
};

}  // namespace ddp
