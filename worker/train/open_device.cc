#include "worker/train/open_device.h"

#include "common/digest.h"
#include "common/files.h"
#include "worker/cpu/cpu_device.h"

namespace ddp {

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int threads) { return OpenCpuDevice(threads); }

std::string FullFingerprint(const Device& device) {
  const std::string program = ReadFile("/proc/self/exe", int64_t{1} << 31).value_or("");
  return absl::StrCat(device.traits().fingerprint, ", build ",
                      Digest().Add(program).Hex().substr(0, 12));
}

}  // namespace ddp
