#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/engine/backend/device.h"
#include "worker/engine/backend/numerics.h"

namespace ddp::engine {

struct GpuInfo {
  std::string uuid;  // As nvidia-smi writes it: "GPU-..." or "MIG-...".
  std::string name;
  int64_t memory_bytes = 0;
  std::string problem;  // Why it cannot be used, if so.
};

struct CudaInventory {
  std::string driver;  // The newest CUDA version that the driver supports.
  std::string toolkit;
  std::string cudnn;
  std::string cublas;
  std::string nccl;
  std::vector<GpuInfo> gpus;  // By CUDA's device number.
  std::string problem;        // Why there are none, and what to do.
};

struct NodePlan {
  std::string node;
  std::string problem;
  std::string engine;  // Empty if cuDNN refuses.
  bool last_resort = false;
  int64_t workspace_bytes = 0;
  std::string refusal;
};

// Counts, and the time that they imply.
struct GpuCost {
  void Add(const GpuCost& more, int64_t times = 1) {
    const auto factor = static_cast<double>(times);
    *this = {flops + factor * more.flops, bytes + factor * more.bytes,
             launches + times * more.launches, seconds + factor * more.seconds};
  }

  double flops = 0;
  double bytes = 0;
  int64_t launches = 0;
  double seconds = 0;
};

// What a GPU would run, found without one.
struct GpuPlan {
  std::string gpu;
  std::string cudnn;
  std::vector<NodePlan> convolutions;
  std::vector<NodePlan> attention;
  int64_t kernels = 0;  // Those that we generate.
  std::string compiler_warnings;
  std::vector<GpuCost> costs;  // Of each graph. Empty if cuDNN refuses a problem.
  double bytes_a_second = 0;
};

// A job's graphs for a device with these traits.
using GraphsFor = std::function<absl::StatusOr<std::vector<Graph>>(const DeviceTraits&)>;

inline constexpr char kCudaPluginVersion[] = DDP_VERSION " with " DDP_NUMERICS;

// What libddp_cuda.so exports, as `ddp_cuda_plugin`. It passes C++ types, so the library and the
// trainer must come from one version.
struct CudaPlugin {
  const char* version;
  CudaInventory (*take_inventory)();
  absl::StatusOr<std::unique_ptr<Device>> (*open)(int index);
  // For a GPU that `open` accepts. Returns a line for people.
  absl::StatusOr<std::string> (*test_nccl)(int index);
  // `gpu` is "h100" or "a100". It needs no driver.
  absl::StatusOr<GpuPlan> (*plan)(const std::string& gpu, const GraphsFor& graphs);
};

}  // namespace ddp::engine
