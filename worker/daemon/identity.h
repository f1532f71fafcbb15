#pragma once

#include <string>
#include <vector>

#include "common/os/files.h"
#include "ddp/v1/worker.pb.h"
#include "worker/daemon/gpu_monitor.h"
#include "worker/daemon/options.h"
#include "worker/daemon/sandbox/roots.h"

namespace ddp {

// Who this worker is, and what it owns.
struct Identity {
  // Takes the device for this process, and asks a trainer to describe it.
  static absl::StatusOr<Identity> Establish(const WorkerOptions& options, const Roots& roots);

  // Its address is empty unless the user gave one.
  v1::Hello hello;
  std::vector<std::string> trainer_command;
  std::vector<std::string> launcher_command;  // Empty unless commands are allowed.
  UniqueFd gpu_lock;
  std::unique_ptr<GpuMonitor> gpu_monitor;  // Null without a GPU or without NVML.
};

}  // namespace ddp
