// How a StepExecutor gets its routines and its memory.

#include "common/os/cores.h"
#include "worker/engine/parallel/strategy_choice.h"
#include "worker/engine/train/step_executor.h"

namespace ddp::engine {

absl::Status StepExecutor::TakePlace(int rank, int ranks, Strategy strategy) {
  DDP_ASSIGN_OR_RETURN(ShardingPlan next,
                       ShardingPlan::Make(workload_, strategy, ranks, workload_.micro_batch));
  executables_.clear();
  if (planner_ && sharding().is_whole() && next.is_whole()) {
    planner_->Resize(std::move(next));
  } else {
    DDP_RETURN_IF_ERROR(Park());
    planner_.emplace(device_, workload_, std::move(next));
  }
  rank_ = rank;
  return Arrange(std::vector<double>(ranks, 1));
}

absl::Status StepExecutor::Rebalance(const std::vector<double>& costs) {
  DDP_RETURN_IF_ERROR(Arrange(costs));
  return PlaceValues();
}

absl::Status StepExecutor::Park() {
  if (placed_ && parked_.empty()) {
    DDP_ASSIGN_OR_RETURN(parked_, ReadPieces());
  }
  placed_ = false;
  reserved_ = 0;
  return absl::OkStatus();
}

absl::StatusOr<int64_t> StepExecutor::UsableBytes() {
  DDP_RETURN_IF_ERROR(OpenFeeds());
  return ddp::engine::UsableBytes(device_, workload_.spec);
}

// It takes as many streams as fit in memory. Their number changes no result.
absl::Status StepExecutor::Arrange(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  executables_.clear();
  DDP_ASSIGN_OR_RETURN(passes_, planner_->PlanWithin(free, rank_, costs, device_.traits().streams));
  const int64_t bytes = StepPlanner::BytesFor(passes_);
  if (bytes > free)
    return StrategyChooser(device_, workload_, sharding().ranks(), free).OutOfMemory(bytes);
  if (bytes > planned_bytes()) {
    DDP_RETURN_IF_ERROR(Park());
    DDP_RETURN_IF_ERROR(device_.Reserve(bytes / int64_t{sizeof(float)}));
    for (const auto& [values, address] : shard().weights)
      DDP_RETURN_IF_ERROR(device_.Write(
          address, std::span(workload_.model.weights()).subspan(values.first, values.size())));
    reserved_ = bytes / int64_t{sizeof(float)};
  }
  for (auto& [key, pass] : passes_) {
    pass.list.feed = supplies_.at(key.first).feed.get();
    DDP_ASSIGN_OR_RETURN(executables_[key], device_.Record(pass.list));
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> StepExecutor::Fits(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  DDP_ASSIGN_OR_RETURN(const StepPlanner::Passes passes, planner_->Plan(rank_, costs, 1));
  return StepPlanner::BytesFor(passes) <= free;
}

absl::Status StepExecutor::OpenFeeds() {
  constexpr int kMaxLoaderThreads = 16;
  const DeviceTraits& traits = device_.traits();
  const int threads =
      traits.kind == "cpu" ? traits.streams : std::min(UsableCores(), kMaxLoaderThreads);
  for (const auto& [phase, data] : workload_.data) {
    if (supplies_.contains(phase)) continue;
    const int64_t most = std::min(workload_.spec.global_batch(), data.size());
    DDP_ASSIGN_OR_RETURN(auto loader, Loader::Open(data, most, threads));
    DDP_ASSIGN_OR_RETURN(auto feed, device_.OpenFeed(loader->table(), most));
    supplies_[phase] = {std::move(loader), std::move(feed)};
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
