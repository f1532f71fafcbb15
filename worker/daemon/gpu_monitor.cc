#include "worker/daemon/gpu_monitor.h"

#include <thread>

#include "common/os/nvml.h"

namespace ddp {
namespace {

constexpr int kMaxXids = 8;

// A MIG instance has memory of its own. The other readings are its whole GPU's.
class Sensors {
 public:
  explicit Sensors(NvmlDevice gpu) : gpu_(gpu) {
    if (!gpu_.Call("nvmlEventSetCreate", &events_) ||
        !gpu_.Call("nvmlDeviceRegisterEvents", gpu_.board(), kXidEvent, events_))
      events_ = nullptr;
  }

  v1::GpuHealth Read(const v1::GpuHealth& before) const {
    v1::GpuHealth health;
    if (Memory memory = {}; gpu_.Call("nvmlDeviceGetMemoryInfo", gpu_.handle(), &memory)) {
      health.set_memory_used_bytes(static_cast<int64_t>(memory.used));
      health.set_memory_total_bytes(static_cast<int64_t>(memory.total));
    }
    if (Utilization busy = {}; gpu_.Call("nvmlDeviceGetUtilizationRates", gpu_.board(), &busy)) {
      health.set_utilization_percent(static_cast<int32_t>(busy.gpu));
    }
    if (unsigned celsius = 0;
        gpu_.Call("nvmlDeviceGetTemperature", gpu_.board(), kDieSensor, &celsius)) {
      health.set_temperature_celsius(static_cast<int32_t>(celsius));
    }
    if (uint64_t errors = 0; gpu_.Call("nvmlDeviceGetTotalEccErrors", gpu_.board(), kUncorrected,
                                       kSinceDriverLoad, &errors)) {
      health.set_ecc_errors(static_cast<int64_t>(errors));
    }
    auto& xids = *health.mutable_xid_errors() = before.xid_errors();
    for (Event event = {};
         events_ != nullptr && gpu_.Call("nvmlEventSetWait_v2", events_, &event, 0U);) {
      if (xids.size() == kMaxXids) xids.erase(xids.begin());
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

  NvmlDevice gpu_;
  void* events_ = nullptr;
};

}  // namespace

std::unique_ptr<GpuMonitor> GpuMonitor::Open(const std::string& uuid) {
  const std::optional<NvmlDevice> gpu = NvmlDevice::Open(uuid);
  if (!gpu) return nullptr;
  auto monitor = std::make_unique<GpuMonitor>();
  std::thread([sensors = Sensors(*gpu), readings = monitor->readings_] {
    for (v1::GpuHealth health; readings.use_count() > 1;
         std::this_thread::sleep_for(std::chrono::seconds(1))) {
      health = sensors.Read(health);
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
