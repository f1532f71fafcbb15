#include "worker/engine/train/batch_feeder.h"

#include "common/base/stopwatch.h"
#include "common/os/cores.h"

namespace ddp::engine {

absl::Status BatchFeeder::Open(Device& device, const Workload& workload) {
  constexpr int kMaxLoaderThreads = 16;
  const DeviceTraits& traits = device.traits();
  const int threads =
      traits.kind == "cpu" ? traits.streams : std::min(UsableCores(), kMaxLoaderThreads);
  for (const auto& [phase, data] : workload.data) {
    if (supplies_.contains(phase)) continue;
    const int64_t most = std::min(workload.spec.global_batch(), data.size());
    DDP_ASSIGN_OR_RETURN(auto loader, Loader::Open(data, most, threads));
    DDP_ASSIGN_OR_RETURN(auto feed, device.OpenFeed(loader->table(), most));
    supplies_[phase] = {std::move(loader), std::move(feed)};
  }
  return absl::OkStatus();
}

absl::StatusOr<std::span<const int64_t>> BatchFeeder::Take(Phase phase, const Batch& batch,
                                                           const std::function<Batch()>& next) {
  const Stopwatch watch;
  Loader& loader = *supplies_.at(phase).loader;
  DDP_ASSIGN_OR_RETURN(const std::span<const int64_t> rows, loader.Take(batch));
  if (loader.table().changes && next) loader.Prefetch(next());
  seconds_ += watch.Seconds();
  return rows;
}

}  // namespace ddp::engine
