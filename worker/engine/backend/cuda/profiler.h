#pragma once

#include "worker/engine/backend/cuda/gpu.h"

namespace ddp::engine::cuda {

// Times a step's kernels by the GPU's own clock. A lap lasts from the end of the one before, so a
// profiled step has to run on one stream.
class Profiler {
 public:
  static absl::StatusOr<std::unique_ptr<Profiler>> Open(Gpu& gpu);
  explicit Profiler(Gpu& gpu) : gpu_(gpu) {}

  // These two put a kernel on the main stream.
  absl::Status BeginStep();
  absl::Status EndLap(const std::string& name);

  // Notes a launch whose laps have these calls and flops.
  void Count(const Profile& launch);
  // Adds the launches since the previous call to the profile that was given then.
  void SwitchTo(Profile* profile);

 private:
  // The clock, and then each name's nanoseconds.
  static constexpr size_t kCounters = 2 * static_cast<size_t>(Op::kCount);

  uint64_t* Counter(size_t index) const { return static_cast<uint64_t*>(counters_.get()) + index; }

  Gpu& gpu_;
  DeviceMemory counters_;
  std::array<uint64_t, kCounters> seen_ = {};
  std::map<std::string, size_t> counter_of_;
  Profile* profile_ = nullptr;
};

}  // namespace ddp::engine::cuda
