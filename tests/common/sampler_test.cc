#include "common/base/sampler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "common/job/schedule.h"
#include "ddp/v1/job_spec.pb.h"
#include "tests/support/helpers.h"

namespace ddp {
namespace {

std::vector<int64_t> Order(int64_t size, uint64_t seed, int64_t epoch) {
  const EpochOrder order(size, seed, epoch);
  std::vector<int64_t> samples(size);
  for (int64_t i = 0; i < size; ++i) samples[i] = order.SampleAt(i);
  return samples;
}

std::vector<int64_t> Identity(int64_t size) {
  std::vector<int64_t> samples(size);
  std::iota(samples.begin(), samples.end(), 0);
  return samples;
}

// How many standard deviations Pearson's statistic lies from what uniform counts would give.
// The cube root makes its distribution normal (Wilson and Hilferty).
double Surprise(const std::vector<int64_t>& counts) {
  const auto cells = static_cast<double>(counts.size());
  const double expected = std::accumulate(counts.begin(), counts.end(), 0.0) / cells;
  double statistic = 0;
  for (const int64_t count : counts)
    statistic += std::pow(static_cast<double>(count) - expected, 2) / expected;
  const double variance = 2 / (9 * (cells - 1));
  return std::abs(std::cbrt(statistic / (cells - 1)) - (1 - variance)) / std::sqrt(variance);
}

constexpr double kTooSurprising = 4.5;

TEST(EpochOrder, UsesEachSampleOnce) {
  std::vector<int64_t> sizes = {1023, 1024, 1025, 60000, 65537};
  for (int64_t size = 1; size <= 300; ++size) sizes.push_back(size);
  for (const int64_t size : sizes) {
    std::vector<int64_t> samples = Order(size, size * 7, size % 5);
    std::sort(samples.begin(), samples.end());
    ASSERT_EQ(samples, Identity(size));
  }
}

TEST(EpochOrder, IsNewForEachEpochAndSeed) {
  std::set<std::vector<int64_t>> orders = {Identity(40)};
  for (int seed = 0; seed < 30; ++seed) {
    for (int epoch = 0; epoch < 30; ++epoch)
      EXPECT_TRUE(orders.insert(Order(40, seed, epoch)).second);
  }
  EXPECT_TRUE(orders.contains(Order(40, 3, 4)));
}

TEST(EpochOrder, DrawsEveryOrderOfASmallSetEquallyOften) {
  int64_t orders = 1;
  for (int64_t size = 2; size <= 5; ++size) {
    orders *= size;
    std::map<std::vector<int64_t>, int64_t> seen;
    for (int epoch = 0; epoch < 12000; ++epoch) ++seen[Order(size, 1, epoch)];
    ASSERT_EQ(std::ssize(seen), orders);
    std::vector<int64_t> counts;
    counts.reserve(seen.size());
    for (const auto& [order, count] : seen) counts.push_back(count);
    EXPECT_LT(Surprise(counts), kTooSurprising) << size;
  }
}

TEST(EpochOrder, DrawsOddAndEvenPermutationsEquallyOften) {
  std::vector<int64_t> parities(2);
  for (int seed = 0; seed < 600; ++seed) {
    std::vector<int64_t> samples = Order(256, seed, 0);
    int swaps = 0;
    for (int64_t i = 0; i < 256; ++i) {
      for (; samples[i] != i; ++swaps) std::swap(samples[i], samples[samples[i]]);
    }
    ++parities[swaps % 2];
  }
  EXPECT_LT(Surprise(parities), kTooSurprising);
}

TEST(EpochOrder, LeavesNoTraceOfPositionOrNeighbourInALargeSet) {
  constexpr int64_t kBins = 20;
  for (const int64_t size : {int64_t{60000}, int64_t{1'000'000'000'000}}) {
    const auto bin = [&](int64_t sample) { return sample / (size / kBins); };
    std::vector<int64_t> by_position(kBins * kBins);
    std::vector<int64_t> by_neighbour(kBins * kBins);
    std::vector<int64_t> by_low_bits(kBins * kBins);
    for (int64_t epoch = 0; epoch < 100'000; ++epoch) {
      const EpochOrder order(size, 9, epoch);
      const int64_t position = epoch % kBins * (size / kBins);
      const int64_t sample = order.SampleAt(position);
      const int64_t next = order.SampleAt(position + 1);
      ++by_position[bin(position) * kBins + bin(sample)];
      ++by_neighbour[bin(sample) * kBins + bin(next)];
      ++by_low_bits[sample % kBins * kBins + next % kBins];
    }
    EXPECT_LT(Surprise(by_position), kTooSurprising);
    EXPECT_LT(Surprise(by_neighbour), kTooSurprising);
    EXPECT_LT(Surprise(by_low_bits), kTooSurprising);
  }
}

v1::JobSpec Spec(int64_t global_batch, bool drop_last) {
  v1::JobSpec spec;
  spec.set_global_batch(global_batch);
  spec.set_epochs(2);
  spec.set_shuffle(true);
  spec.set_drop_last(drop_last);
  return spec;
}

TEST(Schedule, SharesEveryEpochOutWithoutGapOrOverlap) {
  for (const auto& [samples, batch, micro, workers] : std::vector<std::array<int, 4>>{
           {100, 32, 5, 3}, {7, 64, 4, 5}, {96, 32, 32, 4}, {101, 10, 3, 1}}) {
    const Schedule schedule = Schedule::Create(Spec(batch, false), samples).value();
    std::vector<int64_t> seen[2];
    for (int64_t step = 0; step < schedule.total_steps(); ++step) {
      const StepPlan plan = schedule.Plan(step);
      const BatchSplit split = {plan.positions.size(), micro};
      for (int rank = 0; rank < workers; ++rank) {
        const Range share = split.SamplesOf(split.ShareOut(std::vector<double>(workers, 1))[rank]);
        std::vector<int64_t> mine(share.size());
        schedule.SamplesAt(plan.epoch, plan.positions.first + share.first, mine);
        seen[plan.epoch].insert(seen[plan.epoch].end(), mine.begin(), mine.end());
      }
    }
    EXPECT_EQ(seen[0], Order(samples, 0, 0));
    EXPECT_EQ(seen[1], Order(samples, 0, 1));
  }
}

TEST(BatchSplit, GivesSlowRanksLess) {
  const BatchSplit split = {120, 10};
  EXPECT_THAT(split.ShareOut({1, 2}), ElementsAre(Range{0, 8}, Range{8, 12}));
  EXPECT_THAT(split.ShareOut({50, 1, 1}), ElementsAre(Range{0, 0}, Range{0, 6}, Range{6, 12}));
}

TEST(BatchSplit, PrefersWholeSubtreesWhereTheStepTakesNoLonger) {
  EXPECT_THAT((BatchSplit{16, 1}.ShareOut({1, 1, 1, 1, 1})),
              ElementsAre(Range{0, 4}, Range{4, 8}, Range{8, 12}, Range{12, 14}, Range{14, 16}));
  for (int64_t leaves = 1; leaves <= 70; ++leaves) {
    for (int ranks = 1; ranks <= leaves; ++ranks) {
      int64_t next = 0;
      for (const Range share : BatchSplit{leaves, 1}.ShareOut(std::vector<double>(ranks, 1))) {
        ASSERT_EQ(share.first, std::exchange(next, share.end));
        ASSERT_GE(share.size(), 1);
        ASSERT_LE(share.size(), DivideUp(leaves, ranks));
      }
      ASSERT_EQ(next, leaves);
    }
  }
}

TEST(Schedule, DropsTheShortBatchOnlyWhenAsked) {
  EXPECT_EQ(Schedule::Create(Spec(256, false), 60000)->Plan(234).positions, (Range{59904, 60000}));
  EXPECT_EQ(Schedule::Create(Spec(256, true), 60000)->total_steps(), 2 * 234);
  EXPECT_THAT(ErrorOf(Schedule::Create(Spec(256, true), 100)),
              HasSubstr("drop_last leaves nothing"));
}

TEST(Schedule, DefaultMicroBatchGrowsWhereWeightsDoLittleWork) {
  EXPECT_EQ(DefaultMicroBatch(256, 150, false), 16);
  EXPECT_EQ(DefaultMicroBatch(256, 6.3, false), 32);
  EXPECT_EQ(DefaultMicroBatch(256, 1, false), 64);
  EXPECT_EQ(DefaultMicroBatch(4096, 1, false), 128);
  EXPECT_EQ(DefaultMicroBatch(5, 1, false), 5);
}

TEST(Schedule, DefaultMicroBatchShrinksToLeavePiecesToShare) {
  EXPECT_EQ(DefaultMicroBatch(16, 128, false), 4);
  EXPECT_EQ(DefaultMicroBatch(16, 128, true), 8);
  EXPECT_EQ(DefaultMicroBatch(16, 6, false), 16);
}

}  // namespace
}  // namespace ddp
