#pragma once

#include <dlfcn.h>

#include <optional>
#include <string>

namespace ddp {

// A GPU or MIG instance in NVML. That library comes with the driver and has a stable C interface,
// so callers declare the little that they use, and build without NVIDIA's headers.
class NvmlDevice {
 public:
  // Nothing if NVML is missing or does not know the UUID.
  static std::optional<NvmlDevice> Open(const std::string& uuid);

  void* handle() const { return handle_; }
  // A MIG instance's whole GPU, and otherwise the device itself.
  void* board() const { return board_; }

  // Whether it succeeded.
  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library_, name));
    return function != nullptr && function(arguments...) == 0;
  }

 private:
  void* library_ = nullptr;
  void* handle_ = nullptr;
  void* board_ = nullptr;
};

// The UUID of the GPU that a MIG instance is a part of. Empty if NVML cannot tell, and for any
// other device, which does not load NVML.
std::string ParentGpuOf(const std::string& uuid);

}  // namespace ddp
