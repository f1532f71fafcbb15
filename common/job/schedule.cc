#include "common/job/schedule.h"

#include <numeric>
#include <set>

#include "common/base/sampler.h"
#include "common/base/text.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {
namespace {

// The number from `least` to `most` that the largest power of two divides.
int64_t RoundestBetween(int64_t least, int64_t most) {
  while ((most & (most - 1)) >= least) most &= most - 1;
  return most;
}

}  // namespace

std::vector<Range> BatchSplit::ShareOut(const std::vector<double>& costs) const {
  // Each micro-batch goes to the rank that would finish it first.
  std::set<std::pair<double, size_t>> offers;
  for (size_t rank = 0; rank < costs.size(); ++rank) offers.emplace(costs[rank], rank);
  std::vector<int64_t> counts(costs.size());
  for (int64_t number = 0; number < micro_batches(); ++number) {
    const size_t rank = offers.extract(offers.begin()).value().second;
    offers.emplace(static_cast<double>(++counts[rank] + 1) * costs[rank], rank);
  }
  // Some ranks could take one more and finish no later. That leeway goes to runs that end on
  // multiples of large powers of two: they have fewer subtrees, and so fewer sums to send.
  double finish = 0;
  for (size_t rank = 0; rank < costs.size(); ++rank)
    finish = std::max(finish, static_cast<double>(counts[rank]) * costs[rank]);
  int64_t room_after = 0;
  int64_t busy_after = 0;
  for (size_t rank = 0; rank < costs.size(); ++rank) {
    if (counts[rank] == 0) continue;
    if (static_cast<double>(counts[rank] + 1) * costs[rank] <= finish) ++counts[rank];
    room_after += counts[rank];
    ++busy_after;
  }
  std::vector<Range> shares;
  int64_t first = 0;
  for (const int64_t room : counts) {
    int64_t end = first;
    if (room > 0) {
      room_after -= room;
      end = RoundestBetween(std::max(first + 1, micro_batches() - room_after),
                            std::min(first + room, micro_batches() - --busy_after));
    }
    first = shares.emplace_back(Range{first, end}).end;
  }
  return shares;
}

absl::StatusOr<Schedule> Schedule::Create(const v1::JobSpec& spec, int64_t samples) {
  Schedule schedule;
  schedule.samples_ = samples;
  schedule.global_batch_ = spec.global_batch();
  schedule.used_samples_ = spec.drop_last() ? samples - samples % spec.global_batch() : samples;
  if (schedule.used_samples_ == 0) {
    return BadInput("drop_last leaves nothing to train on: the data has ", Count(samples, "sample"),
                    " and global_batch is ", spec.global_batch(),
                    ". Lower global_batch or remove drop_last.");
  }
  schedule.total_steps_ =
      spec.has_steps() ? spec.steps() : spec.epochs() * schedule.steps_per_epoch();
  schedule.seed_ = spec.seed();
  schedule.shuffle_ = spec.shuffle();
  return schedule;
}

StepPlan Schedule::Plan(int64_t step) const {
  return {.epoch = step / steps_per_epoch(),
          .positions = Piece({0, used_samples_}, global_batch_, step % steps_per_epoch())};
}

void Schedule::SamplesAt(int64_t epoch, int64_t first_position, std::span<int64_t> samples) const {
  std::iota(samples.begin(), samples.end(), first_position);
  if (!shuffle_) return;
  const EpochOrder order(samples_, seed_, epoch);
  for (int64_t& sample : samples) sample = order.SampleAt(sample);
}

int64_t DefaultMicroBatch(int64_t global_batch, double uses_per_weight, bool has_batch_norm) {
  // Each micro-batch costs one pass over the gradient, which this much arithmetic a weight dwarfs.
  constexpr double kUsesToAmortize = 128;
  constexpr int64_t kMinCount = 4;
  constexpr int64_t kMaxCount = 1024;
  constexpr int64_t kUsual = 16;                    // Fills the widest vector with samples.
  const int64_t smallest = has_batch_norm ? 8 : 1;  // Statistics of fewer samples are too noisy.
  int64_t size = kUsual;
  while (size > smallest && size * kMinCount > global_batch &&
         static_cast<double>(size) * uses_per_weight >= 2 * kUsesToAmortize) {
    size /= 2;
  }
  while (static_cast<double>(size) * uses_per_weight < kUsesToAmortize &&
         size * 2 * kMinCount <= global_batch) {
    size *= 2;
  }
  while (size * kMaxCount < global_batch) size *= 2;
  return std::min(size, global_batch);
}

}  // namespace ddp
