#include "worker/engine/train/step_executor.h"

#include <numeric>

#include "common/base/digest.h"
#include "common/base/sampler.h"
#include "worker/engine/parallel/strategy_choice.h"
#include "worker/engine/workload/optimizer.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::engine {
namespace {

constexpr uint64_t kAugmentationStream = 0x666c6970;

}  // namespace

absl::StatusOr<std::string> StepExecutor::Connect(runtime::ProcessGroup& group) {
  Disconnect();
  hosts_ = group.HostsOf(group.AllRanks());
  DDP_ASSIGN_OR_RETURN(communicator_, device_.Connect(group));
  return communicator_->Describe();
}

void StepExecutor::Disconnect() {
  communicator_ = nullptr;
  executables_.clear();
}

absl::Status StepExecutor::TakePlace(int rank, int ranks, Strategy strategy) {
  DDP_ASSIGN_OR_RETURN(ShardingPlan next,
                       ShardingPlan::Make(workload_, strategy, ranks, workload_.micro_batch));
  executables_.clear();
  if (planner_ && sharding().is_whole() && next.is_whole()) {
    planner_->Resize(std::move(next));
  } else {
    DDP_RETURN_IF_ERROR(state_.ChangeLayout(next.ShardOf(rank)));
    planner_.emplace(device_, workload_, std::move(next));
  }
  rank_ = rank;
  planner_->SetHosts(hosts_);
  return RecordExecutables(std::vector<double>(ranks, 1));
}

absl::Status StepExecutor::Rebalance(const std::vector<double>& costs) {
  DDP_RETURN_IF_ERROR(RecordExecutables(costs));
  return state_.Place();
}

absl::StatusOr<bool> StepExecutor::Fits(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  DDP_ASSIGN_OR_RETURN(const StepPlanner::Passes passes, planner_->Plan(rank_, costs, 1));
  return StepPlanner::BytesFor(passes) <= free;
}

absl::StatusOr<int64_t> StepExecutor::UsableBytes() {
  DDP_RETURN_IF_ERROR(feeder_.Open(device_, workload_));
  return engine::UsableBytes(device_, workload_.spec);
}

// It takes as many streams as fit in memory. Their number changes no result.
absl::Status StepExecutor::RecordExecutables(const std::vector<double>& costs) {
  DDP_ASSIGN_OR_RETURN(const int64_t free, UsableBytes());
  executables_.clear();
  DDP_ASSIGN_OR_RETURN(passes_, planner_->PlanWithin(free, rank_, costs, device_.traits().streams));
  const int64_t bytes = StepPlanner::BytesFor(passes_);
  if (bytes > free)
    return StrategyChooser(device_, workload_, sharding().ranks(), free).OutOfMemory(bytes);
  DDP_RETURN_IF_ERROR(state_.Reserve(bytes));
  for (auto& [key, pass] : passes_) {
    pass.list.feed = feeder_.FeedOf(key.first);
    pass.list.communicator = communicator_.get();
    DDP_ASSIGN_OR_RETURN(executables_[key], device_.Record(pass.list));
  }
  return absl::OkStatus();
}

Batch StepExecutor::BatchAt(Phase phase, Range positions) const {
  const Range share = passes_.at({phase, positions.size()}).share;
  Batch batch = {std::vector<int64_t>(share.size())};
  std::iota(batch.samples.begin(), batch.samples.end(), positions.first + share.first);
  return batch;
}

Batch StepExecutor::TrainingBatch(int64_t step) const {
  const StepPlan plan = workload_.schedule.Plan(step);
  Batch batch = BatchAt(Phase::kTrain, plan.positions);
  if (!batch.samples.empty())
    workload_.schedule.SamplesAt(plan.epoch, batch.samples[0], batch.samples);
  batch.key = MixWords(MixWords(workload_.spec.seed(), kAugmentationStream), plan.epoch);
  return batch;
}

absl::Status StepExecutor::Launch(Key key, const Batch& batch, const StepValues& values,
                                  const std::function<Batch()>& next) {
  DDP_ASSIGN_OR_RETURN(const std::span<const int64_t> rows, feeder_.Take(key.first, batch, next));
  return executables_.at(key)->Launch(rows, values);
}

// A GPU that waits for its peers looks like one that computes.
absl::StatusOr<BatchStats> StepExecutor::Collect() {
  const runtime::Doing doing("waiting for its device", -1, runtime::Doing::kWaitForRanks);
  absl::StatusOr<BatchStats> stats = device_.Collect();
  if (stats.ok()) runtime::NoteProgress();
  return stats;
}

absl::Status StepExecutor::LaunchStep(int64_t step) {
  const Batch batch = TrainingBatch(step);
  samples_ += std::ssize(batch.samples);
  return Launch({Phase::kTrain, workload_.schedule.Plan(step).positions.size()}, batch,
                ValuesForStep(workload_.spec, workload_.schedule, step),
                [&] { return TrainingBatch(step + 1); });
}

// The device works ahead of the host by up to its queue's depth. After a launch has failed, the
// earlier ones are still collected, because they may have changed the weights.
absl::Status StepExecutor::Train(Range steps, const std::stop_token& over,
                                 const std::function<absl::Status(const BatchStats&)>& finished) {
  absl::Status launching;
  int64_t launched = steps.first;
  for (int64_t step = steps.first; step < steps.end; ++step) {
    const runtime::Doing doing("step", step + 1);
    while (launching.ok() && launched < std::min(step + device_.traits().queue_depth, steps.end)) {
      launching = over.stop_requested() ? runtime::GenerationOver() : LaunchStep(launched);
      if (launching.ok()) ++launched;
    }
    if (launched == step) break;
    DDP_ASSIGN_OR_RETURN(const BatchStats stats, Collect());
    DDP_RETURN_IF_ERROR(finished(stats));
  }
  return launching;
}

absl::StatusOr<EvalMetrics> StepExecutor::Evaluate(
    Phase phase, const std::function<absl::Status(Range)>& after_batch) {
  const Range all = {0, workload_.data.at(phase).size()};
  const int64_t size = workload_.spec.global_batch();
  const int64_t batches = DivideUp(all.size(), size);
  EvalMetrics score;
  for (int64_t index = 0; index < batches; ++index) {
    const runtime::Doing doing("evaluation, batch", index + 1);
    const Range positions = Piece(all, size, index);
    DDP_RETURN_IF_ERROR(Launch({phase, positions.size()}, BatchAt(phase, positions), {}, [&] {
      return BatchAt(phase, Piece(all, size, (index + 1) % batches));
    }));
    DDP_ASSIGN_OR_RETURN(const BatchStats stats, Collect());
    score.Add(stats);
    DDP_RETURN_IF_ERROR(after_batch(positions));
  }
  return score;
}

absl::StatusOr<std::vector<float>> StepExecutor::ReadSums(Phase phase, int64_t batch) {
  const CommandList& list = passes_.at({phase, batch}).list;
  std::vector<float> sums(list.stats - list.sums);
  DDP_RETURN_IF_ERROR(device_.Read(list.sums, sums));
  return sums;
}

StepExecutor::Work StepExecutor::TakeWork() {
  Work work = {device_.TakeTimes(), std::exchange(samples_, 0)};
  work.samples += work.times.samples_taken_over;
  work.times.load += feeder_.TakeSeconds();
  return work;
}

absl::StatusOr<std::string> StepExecutor::Audit(std::vector<int64_t> samples) {
  DDP_RETURN_IF_ERROR(Launch(StepPlanner::kAudit, {std::move(samples)}, {}, nullptr));
  DDP_RETURN_IF_ERROR(device_.Collect().status());
  DDP_ASSIGN_OR_RETURN(const std::vector<float> gradient,
                       ReadSums(StepPlanner::kAudit.first, StepPlanner::kAudit.second));
  Digest digest;
  for (const UpdateChunk& chunk : *workload_.update.chunks)
    digest.Add(std::as_bytes(std::span(gradient).subspan(chunk.offset, chunk.count)));
  return digest.Hex();
}

}  // namespace ddp::engine
