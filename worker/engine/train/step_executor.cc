#include "worker/engine/train/step_executor.h"

#include <numeric>

#include "common/base/digest.h"
#include "common/base/sampler.h"
#include "common/base/stopwatch.h"
#include "worker/engine/workload/optimizer.h"

namespace ddp::engine {
namespace {

constexpr uint64_t kAugmentationStream = 0x666c6970;

}  // namespace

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
  const Stopwatch watch;
  Loader& loader = *supplies_.at(key.first).loader;
  DDP_ASSIGN_OR_RETURN(const std::span<const int64_t> rows, loader.Take(batch));
  if (loader.table().changes && next) loader.Prefetch(next());
  load_seconds_ += watch.Seconds();
  return executables_.at(key)->Launch(rows, values);
}

absl::StatusOr<int64_t> StepExecutor::LaunchStep(int64_t step) {
  const Batch batch = TrainingBatch(step);
  DDP_RETURN_IF_ERROR(Launch({Phase::kTrain, workload_.schedule.Plan(step).positions.size()}, batch,
                             ValuesForStep(workload_.spec, workload_.schedule, step),
                             [&] { return TrainingBatch(step + 1); }));
  return std::ssize(batch.samples);
}

absl::StatusOr<EvalMetrics> StepExecutor::Evaluate(
    Phase phase, const std::function<absl::Status(Range)>& after_batch) {
  const Range all = {0, workload_.data.at(phase).size()};
  const int64_t size = workload_.spec.global_batch();
  const int64_t batches = DivideUp(all.size(), size);
  EvalMetrics score;
  for (int64_t index = 0; index < batches; ++index) {
    const Range positions = Piece(all, size, index);
    DDP_RETURN_IF_ERROR(Launch({phase, positions.size()}, BatchAt(phase, positions), {}, [&] {
      return BatchAt(phase, Piece(all, size, (index + 1) % batches));
    }));
    DDP_ASSIGN_OR_RETURN(const BatchStats stats, device_.Collect());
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

DeviceTimes StepExecutor::TakeTimes() {
  DeviceTimes times = device_.TakeTimes();
  times.load += std::exchange(load_seconds_, 0);
  return times;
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
