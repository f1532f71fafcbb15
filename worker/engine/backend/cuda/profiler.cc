#include "worker/engine/backend/cuda/profiler.h"

namespace ddp::engine::cuda {

absl::StatusOr<std::unique_ptr<Profiler>> Profiler::Open(Gpu& gpu) {
  auto profiler = std::make_unique<Profiler>(gpu);
  DDP_RETURN_IF_ERROR(gpu.Allocate(profiler->counters_, sizeof seen_));
  return profiler;
}

absl::Status Profiler::BeginStep() {
  DDP_CUDA(Launch(Stamp{Counter(0)}, gpu_.main_stream()));
  return absl::OkStatus();
}

absl::Status Profiler::EndLap(const std::string& name) {
  const size_t index = counter_of_.emplace(name, counter_of_.size() + 1).first->second;
  DDP_CUDA(Launch(Lap{Counter(0), Counter(index)}, gpu_.main_stream()));
  return absl::OkStatus();
}

void Profiler::Count(const Profile& launch) {
  if (profile_ == nullptr) return;
  for (const auto& [name, cost] : launch) {
    (*profile_)[name].calls += cost.calls;
    (*profile_)[name].flops += cost.flops;
  }
}

void Profiler::SwitchTo(Profile* profile) {
  Profile* const earlier = std::exchange(profile_, profile);
  std::array<uint64_t, kCounters> now = {};
  // The GPU's failure shows at its next launch.
  if (!gpu_.Copy(now.data(), counters_.get(), sizeof now).ok()) return;
  for (const auto& [name, index] : counter_of_) {
    if (earlier != nullptr && earlier->contains(name))
      (*earlier)[name].seconds += 1e-9 * static_cast<double>(now[index] - seen_[index]);
  }
  seen_ = now;
}

}  // namespace ddp::engine::cuda
