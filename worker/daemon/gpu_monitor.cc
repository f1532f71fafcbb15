#include "worker/daemon/gpu_monitor.h"

#include <dlfcn.h>

#include <thread>

namespace ddp {
namespace {

constexpr int kMostXids = 8;

// NVML comes with the driver and has a stable C interface, so the little that is used here is
// declared here, and the daemon builds without NVIDIA's headers.
class Nvml {
 public:
  bool Open(const std::string& uuid) {
    library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library_ == nullptr || !Call("nvmlInit_v2") ||
        !Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device_))
      return false;
    // A MIG instance has memory of its own. The other readings are its whole GPU's.
    if (!uuid.starts_with("MIG-") ||
        !Call("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", device_, &board_))
      board_ = device_;
    if (!Call("nvmlEventSetCreate", &events_) ||
        !Call("nvmlDeviceRegisterEvents", board_, kXidEvent, events_))
      events_ = nullptr;
    return true;
  }

  v1::GpuHealth Read(const v1::GpuHealth& before) const {
    v1::GpuHealth health;
    if (Memory memory = {}; Call("nvmlDeviceGetMemoryInfo", device_, &memory)) {
      health.set_memory_used_bytes(static_cast<int64_t>(memory.used));
      health.set_memory_total_bytes(static_cast<int64_t>(memory.total));
    }
    if (Utilization busy = {}; Call("nvmlDeviceGetUtilizationRates", board_, &busy)) {
      health.set_utilization_percent(static_cast<int32_t>(busy.gpu));
    }
    if (unsigned celsius = 0; Call("nvmlDeviceGetTemperature", board_, kDieSensor, &celsius)) {
      health.set_temperature_celsius(static_cast<int32_t>(celsius));
    }
    if (uint64_t errors = 0;
        Call("nvmlDeviceGetTotalEccErrors", board_, kUncorrected, kSinceDriverLoad, &errors)) {
      health.set_ecc_errors(static_cast<int64_t>(errors));
    }
    auto& xids = *health.mutable_xid_errors() = before.xid_errors();
    for (Event event = {};
         events_ != nullptr && Call("nvmlEventSetWait_v2", events_, &event, 0U);) {
      if (xids.size() == kMostXids) xids.erase(xids.begin());
      xids.Add(static_cast<int32_t>(event.data));
    }
    return health;
  }

 private:
  static constexpr uint64_t kXidEvent = 8;
  static constexpr int kDieSensor = 0;
  static constexpr int kUncorrected = 1;
  static constexpr int kSinceDriverLoad = 0;

  struct Memory {
    uint64_t total, free, used;
  };
  struct Utilization {
    unsigned gpu, memory;
  };
  struct Event {
    void* device;
    uint64_t type, data;
    unsigned gpu_instance, compute_instance;
  };

  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function != nullptr && function(arguments...) == 0;
  }

  void* library_ = nullptr;
  void* device_ = nullptr;
  void* board_ = nullptr;
  void* events_ = nullptr;
};

}  // namespace

std::unique_ptr<GpuMonitor> GpuMonitor::Open(const std::string& uuid) {
  Nvml nvml;
  if (!nvml.Open(uuid)) return nullptr;
  auto monitor = std::make_unique<GpuMonitor>();
  std::thread([nvml, readings = monitor->readings_] {
    for (v1::GpuHealth health; readings.use_count() > 1;
         std::this_thread::sleep_for(std::chrono::seconds(1))) {
      health = nvml.Read(health);
      const std::lock_guard lock(readings->mutex);
      readings->health = health;
    }
  }).detach();
  return monitor;
}

v1::GpuHealth GpuMonitor::Latest() const {
  const std::lock_guard lock(readings_->mutex);
  return readings_->health;
}

}  // namespace ddp
