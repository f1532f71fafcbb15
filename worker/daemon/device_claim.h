#pragma once

#include <string>

#include "common/os/files.h"
#include "worker/daemon/options.h"

namespace ddp {

// The device that this daemon owns.
struct DeviceClaim {
  std::string trainer_device;  // "cpu:THREADS" or "cuda:INDEX".
  std::string why_cpu;
  std::string uuid;
  UniqueFd lock;  // Keeps other daemons off the GPU until this process ends.
};

// May pin the process to cores and change its environment, so call it before any thread starts.
absl::StatusOr<DeviceClaim> ClaimDevice(const WorkerOptions& options);

}  // namespace ddp
