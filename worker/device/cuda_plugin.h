#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/device/device.h"

namespace ddp {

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

// What libddp_cuda.so exports, as `ddp_cuda_plugin`. It passes C++ types, so the library and the
// trainer must come from one version.
struct CudaPlugin {
  const char* version;
  CudaInventory (*take_inventory)();
  absl::StatusOr<std::unique_ptr<Device>> (*open)(int index);
};

}  // namespace ddp
