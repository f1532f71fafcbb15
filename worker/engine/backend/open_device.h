#pragma once

#include <memory>
#include <string>

#include "ddp/v1/cluster.pb.h"
#include "worker/engine/backend/cuda_plugin.h"

// The GPU library is ../lib/libddp_cuda.so from the program, or DDP_CUDA_LIBRARY.

namespace ddp::engine {

// `name` is "cpu:THREADS" or "cuda:INDEX".
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& name);

// Runs NCCL on one rank of a device that OpenDevice accepts. Returns a line for people.
absl::StatusOr<std::string> TestNccl(const std::string& name);

// It needs NVIDIA's libraries, but neither a GPU nor its driver.
absl::StatusOr<GpuPlan> PlanForGpu(const std::string& gpu, const GraphsFor& graphs);

v1::GpuInventory TakeGpuInventory();

}  // namespace ddp::engine
