#include "common/os/nvml.h"

namespace ddp {

std::optional<NvmlDevice> NvmlDevice::Open(const std::string& uuid) {
  NvmlDevice device;
  device.library_ = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  if (device.library_ == nullptr || !device.Call("nvmlInit_v2") ||
      !device.Call("nvmlDeviceGetHandleByUUID", uuid.c_str(), &device.handle_))
    return std::nullopt;
  if (!uuid.starts_with("MIG-") ||
      !device.Call("nvmlDeviceGetDeviceHandleFromMigDeviceHandle", device.handle_, &device.board_))
    device.board_ = device.handle_;
  return device;
}

std::string ParentGpuOf(const std::string& uuid) {
  if (!uuid.starts_with("MIG-")) return "";
  constexpr unsigned kUuidBytes = 96;
  char parent[kUuidBytes] = {};
  const std::optional<NvmlDevice> device = NvmlDevice::Open(uuid);
  const bool known = device && device->board() != device->handle() &&
                     device->Call("nvmlDeviceGetUUID", device->board(), parent, kUuidBytes);
  return known ? parent : "";
}

}  // namespace ddp
