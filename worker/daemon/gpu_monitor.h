#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "ddp/v1/cluster.pb.h"

namespace ddp {

// Reads a GPU's health from NVML once a second. A sick GPU can make NVML block, so that happens
// on a thread of its own, which nothing ever waits for.
class GpuMonitor {
 public:
  // Null if NVML is missing or does not know the GPU.
  static std::unique_ptr<GpuMonitor> Open(const std::string& uuid);

  v1::GpuHealth Latest() const;

 private:
  struct Readings {
    std::mutex mutex;
    v1::GpuHealth health;
  };

  std::shared_ptr<Readings> readings_ = std::make_shared<Readings>();
};

}  // namespace ddp
