// How a Replica gets its routines and its memory.

#include "common/cores.h"
#include "worker/train/replica.h"
#include "worker/train/strategy_choice.h"

namespace ddp {

absl::Status Replica::TakePlace(int rank, int ranks, Strategy strategy) {
  DDP_ASSIGN_OR_RETURN(Layout next,
                       Layout::Make(workload_, strategy, ranks, workload_.micro_batch));
  routines_.clear();
  if (blueprint_ && layout().is_whole() && next.is_whole()) {
    blueprint_->Resize(std::move(next));
  } else {
    DDP_RETURN_IF_ERROR(Park());
    blueprint_.emplace(device_, workload_, std::move(next));
  }
  rank_ = rank;
  return Arrange(std::vector<double>(ranks, 1));
}

absl::Status Replica::Rebalance(const std::vector<double>& costs) {
  DDP_RETURN_IF_ERROR(Arrange(costs));
  return PlaceValues();
}

absl::Status Replica::Park() {
  if (placed_ && parked_.empty()) {
    DDP_ASSIGN_OR_RETURN(parked_, ReadPieces());
  }
  placed_ = false;
  reserved_ = 0;
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Replica::UsableBytes() {
  DDP_RETURN_IF_ERROR(OpenFeeds());
  return ddp::UsableBytes(device_, workload_.spec);
}

// It takes as many streams as fit in memory. Their number changes no result.
absl::Status Replica::Arrange(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  routines_.clear();
  DDP_ASSIGN_OR_RETURN(passes_,
                       blueprint_->PlanWithin(free, rank_, costs, device_.traits().streams));
  const int64_t bytes = Blueprint::BytesFor(passes_);
  if (bytes > free)
    return StrategyChooser(device_, workload_, layout().ranks(), free).OutOfMemory(bytes);
  if (bytes > planned_bytes()) {
    DDP_RETURN_IF_ERROR(Park());
    DDP_RETURN_IF_ERROR(device_.Reserve(bytes / int64_t{sizeof(float)}));
    for (const auto& [values, address] : holding().weights)
      DDP_RETURN_IF_ERROR(device_.Write(
          address, std::span(workload_.model.weights()).subspan(values.first, values.size())));
    reserved_ = bytes / int64_t{sizeof(float)};
  }
  for (auto& [key, pass] : passes_) {
    pass.script.feed = supplies_.at(key.first).feed.get();
    DDP_ASSIGN_OR_RETURN(routines_[key], device_.Record(pass.script));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Replica::Fits(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  DDP_ASSIGN_OR_RETURN(const Blueprint::Passes passes, blueprint_->Plan(rank_, costs, 1));
  return Blueprint::BytesFor(passes) <= free;
}

absl::Status Replica::OpenFeeds() {
  constexpr int kMostLoaderThreads = 16;
  const DeviceTraits& traits = device_.traits();
  const int threads =
      traits.kind == "cpu" ? traits.streams : std::min(UsableCores(), kMostLoaderThreads);
  for (const auto& [phase, data] : workload_.data) {
    if (supplies_.contains(phase)) continue;
    const int64_t most = std::min(workload_.spec.global_batch(), data.size());
    DDP_ASSIGN_OR_RETURN(auto loader, Loader::Open(data, most, threads));
    DDP_ASSIGN_OR_RETURN(auto feed, device_.OpenFeed(loader->table(), most));
    supplies_[phase] = {std::move(loader), std::move(feed)};
  }
  return absl::OkStatus();
}

}  // namespace ddp
