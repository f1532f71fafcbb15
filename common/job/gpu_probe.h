#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "ddp/v1/cluster.pb.h"

// Questions about this host's devices. A ddp-trainer process answers them, so that the caller
// never loads a driver, and a driver's crash cannot take it down.

namespace ddp {

std::string TrainerPath();

// `device` is "cpu:THREADS" or "cuda:INDEX". `ruleset` is a Landlock ruleset for the trainer.
absl::StatusOr<v1::Device> DescribeDevice(const std::string& device, int ruleset = -1);

// A failure shows as the inventory's problem.
v1::GpuInventory ProbeGpus();

// At least one, or an error that says why there is none.
absl::StatusOr<std::vector<v1::Gpu>> UsableGpus();

}  // namespace ddp
