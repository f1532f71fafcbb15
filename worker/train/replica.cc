#include "worker/train/replica.h"

#include <numeric>

#include "common/digest.h"
#include "common/sampler.h"
#include "common/stopwatch.h"
#include "worker/train/optimizer.h"

namespace ddp {
namespace {

constexpr uint64_t kAugmentationStream = 0x666c6970;

}  // namespace

Batch Replica::BatchAt(Phase phase, Range positions) const {
  const Range share = passes_.at({phase, positions.size()}).share;
  Batch batch = {std::vector<int64_t>(share.size())};
  std::iota(batch.samples.begin(), batch.samples.end(), positions.first + share.first);
  return batch;
}

Batch Replica::TrainingBatch(int64_t step) const {
  const StepPlan plan = workload_.schedule.Plan(step);
  Batch batch = BatchAt(Phase::kTrain, plan.positions);
  if (!batch.samples.empty())
    workload_.schedule.SamplesAt(plan.epoch, batch.samples[0], batch.samples);
  batch.key = MixWords(MixWords(workload_.spec.seed(), kAugmentationStream), plan.epoch);
  return batch;
}

absl::Status Replica::Launch(Key key, const Batch& batch, const StepValues& values,
                             const std::function<Batch()>& next) {
  const Stopwatch watch;
  Loader& loader = *supplies_.at(key.first).loader;
  DDP_ASSIGN_OR_RETURN(const std::span<const int64_t> rows, loader.Take(batch));
  if (loader.table().changes && next) loader.Prefetch(next());
  load_seconds_ += watch.Seconds();
  return routines_.at(key)->Launch(rows, values);
}

absl::StatusOr<int64_t> Replica::LaunchStep(int64_t step) {
  const Batch batch = TrainingBatch(step);
  DDP_RETURN_IF_ERROR(Launch({Phase::kTrain, workload_.schedule.Plan(step).positions.size()}, batch,
                             ValuesForStep(workload_.spec, workload_.schedule, step),
                             [&] { return TrainingBatch(step + 1); }));
  return std::ssize(batch.samples);
}

absl::StatusOr<Score> Replica::Evaluate(Phase phase,
                                        const std::function<absl::Status(Range)>& after_batch) {
  const Range all = {0, workload_.data.at(phase).size()};
  const int64_t size = workload_.spec.global_batch();
  const int64_t batches = DivideUp(all.size(), size);
  Score score;
  for (int64_t index = 0; index < batches; ++index) {
    const Range positions = Piece(all, size, index);
    DDP_RETURN_IF_ERROR(Launch({phase, positions.size()}, BatchAt(phase, positions), {}, [&] {
      return BatchAt(phase, Piece(all, size, (index + 1) % batches));
    }));
    DDP_ASSIGN_OR_RETURN(const Totals totals, device_.Collect());
    score.Add(totals);
    DDP_RETURN_IF_ERROR(after_batch(positions));
  }
  return score;
}

absl::StatusOr<std::vector<float>> Replica::ReadSums(Phase phase, int64_t batch) {
  const Script& script = passes_.at({phase, batch}).script;
  std::vector<float> sums(script.totals - script.sums);
  DDP_RETURN_IF_ERROR(device_.Read(script.sums, sums));
  return sums;
}

DeviceTimes Replica::TakeTimes() {
  DeviceTimes times = device_.TakeTimes();
  times.load += std::exchange(load_seconds_, 0);
  return times;
}

absl::StatusOr<std::string> Replica::Audit(std::vector<int64_t> samples) {
  DDP_RETURN_IF_ERROR(Launch(Blueprint::kAudit, {std::move(samples)}, {}, nullptr));
  DDP_RETURN_IF_ERROR(device_.Collect().status());
  DDP_ASSIGN_OR_RETURN(const std::vector<float> gradient,
                       ReadSums(Blueprint::kAudit.first, Blueprint::kAudit.second));
  Digest digest;
  for (const UpdateChunk& chunk : *workload_.update.chunks)
    digest.Add(std::as_bytes(std::span(gradient).subspan(chunk.offset, chunk.count)));
  return digest.Hex();
}

}  // namespace ddp
