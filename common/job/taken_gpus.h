#pragma once

#include <set>
#include <string>

#include "ddp/v1/cluster.pb.h"

namespace ddp {

// Follows a count of workers that TakenGpus has lowered.
inline constexpr char kMigCountsOnce[] =
    ", counting the MIG instances of one GPU once, since NCCL cannot join them";

// The GPUs of which one job has a MIG instance. It can have no second: NCCL knows a device by its
// PCI address, which the instances share, and refuses two ranks on one.
class TakenGpus {
 public:
  bool Excludes(const v1::Device& device, const std::string& host) const {
    return IsMig(device) && taken_.contains(GpuOf(device, host));
  }

  // Returns false if the device was excluded.
  bool Take(const v1::Device& device, const std::string& host) {
    return !IsMig(device) || taken_.insert(GpuOf(device, host)).second;
  }

 private:
  static bool IsMig(const v1::Device& device) { return device.uuid().starts_with("MIG-"); }

  // A host's instances that do not name their GPU may all be parts of one.
  static std::string GpuOf(const v1::Device& device, const std::string& host) {
    return device.parent_uuid().empty() ? host : device.parent_uuid();
  }

  std::set<std::string> taken_;
};

}  // namespace ddp
