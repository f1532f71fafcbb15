#include "worker/engine/parallel/step_builder.h"

#include <array>
#include <deque>
#include <random>

#include "tests/support/helpers.h"
#include "worker/runtime/comm/reduce_plan.h"

namespace ddp::engine {
namespace {

constexpr int64_t kSumsSize = 3 * 64 + kStatsSize;

// The design's tree, written the plain way.
std::string TreeOver(int64_t first, int64_t end) {
  if (end - first == 1) return absl::StrCat(first);
  int64_t half = 1;
  while (2 * half < end - first) half *= 2;
  return absl::StrCat("(", TreeOver(first, first + half), "+", TreeOver(first + half, end), ")");
}

struct NoProgram : Program {
  int64_t workspace_bytes() const override { return 1; }
  int64_t packed_bytes() const override { return 1; }
};

// Runs all ranks' commands on formulas instead of floats. Streams advance in a random order that
// keeps only to the commands' stated dependencies, so a missing one shows as a wrong formula.
class StepSimulation {
 public:
  StepSimulation(BatchSplit split, const std::vector<double>& costs, std::mt19937& random,
                 Reduction reduction = Reduction::kExact, bool on_one_host = false)
      : split_(split), shares_(split.ShareOut(costs)), random_(random) {
    std::vector<Range> buckets = {{0, kSumsSize}};
    if (random() % 2 == 0) buckets = {{128, kSumsSize}, {0, 128}};
    const int64_t window = std::array<int64_t, 3>{0, 16, 256}[random() % 3];
    std::vector<int> hosts = {0};
    for (const auto odds = on_one_host ? 0 : random() % 3; hosts.size() < costs.size();)
      hosts.push_back(hosts.back() + (random() % 4 < odds ? 1 : 0));
    for (int rank = 0; rank < std::ssize(costs); ++rank) {
      StepRecipe recipe = {.split = split,
                           .rank = rank,
                           .shares = shares_,
                           .hosts = hosts,
                           .streams = static_cast<int>(random() % 4) + 1,
                           .buckets = buckets,
                           .sum_window = window,
                           .update = Update{}};
      recipe.reduction = reduction;
      recipe.adds_to_siblings = buckets.size() == 1 && random() % 2 == 0;
      recipe.packs_weights = buckets.size() == 1 && random() % 2 == 0;
      for (int64_t size = 1; size <= split.micro_batch; ++size) recipe.programs[size] = &program_;
      Rank& added = ranks_.emplace_back(Rank{BuildStep(recipe)});
      added.memory.resize(added.list.end.bytes / FloatPtr::kSize);
      added.progress.resize(added.list.commands.size());
    }
  }

  // Returns the gradient that each rank's update saw.
  std::vector<std::vector<std::string>> Run() {
    for (std::vector<std::pair<int, int>> ready; !(ready = Ready()).empty();) {
      const auto [rank, index] = ready[random_() % ready.size()];
      Step(rank, index);
    }
    std::vector<std::vector<std::string>> gradients;
    gradients.reserve(ranks_.size());
    for (const Rank& rank : ranks_) gradients.push_back(rank.gradient);
    return gradients;
  }

  int64_t floats_sent() const { return floats_sent_; }

 private:
  enum Progress { kWaiting, kSent, kDone };
  using Block = std::vector<std::string>;

  struct Rank {
    CommandList list;
    Block memory;
    std::vector<Progress> progress;
    Block gradient;
    int parts_packed = 0;
    int parts = 0;
  };

  bool CanReceive(int rank, const Exchange& exchange) {
    std::map<int, size_t> wanted;
    return std::all_of(exchange.receives.begin(), exchange.receives.end(),
                       [&](const Transfer& transfer) {
                         return ++wanted[transfer.peer] <= wires_[{transfer.peer, rank}].size();
                       });
  }

  std::vector<std::pair<int, int>> Ready() {
    std::vector<std::pair<int, int>> ready;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const std::vector<Progress>& progress = ranks_[rank].progress;
      std::set<int> busy;
      for (int index = 0; index < std::ssize(progress); ++index) {
        const Command& command = ranks_[rank].list.commands[index];
        if (progress[index] == kDone || !busy.insert(command.stream).second) continue;
        if (std::all_of(command.after.begin(), command.after.end(),
                        [&](int other) { return progress[other] == kDone; }) &&
            (progress[index] == kWaiting || CanReceive(rank, std::get<Exchange>(command.work)))) {
          ready.emplace_back(rank, index);
        }
      }
    }
    return ready;
  }

  void Step(int number, int index) {
    Rank& rank = ranks_[number];
    const auto at = [&](auto place) { return rank.memory.begin() + place.bytes / FloatPtr::kSize; };
    const Command::Work& work = rank.list.commands[index].work;
    const Progress before = std::exchange(rank.progress[index], kDone);
    if (const auto* run = std::get_if<RunProgram>(&work)) {
      const int64_t share = shares_[number].first;
      std::fill_n(at(run->sums + run->bucket.first), run->bucket.size(),
                  absl::StrCat(run->micro_batch));
      EXPECT_EQ(run->micro_batch, share + run->first_sample / split_.micro_batch);
      EXPECT_TRUE(!run->packed || (rank.parts > 0 && rank.parts_packed == rank.parts));
      std::string sum = absl::StrCat(run->micro_batch);
      for (const FloatPtr sibling : run->siblings)
        sum = absl::StrCat("(", *at(sibling), "+", sum, ")");
      if (!run->siblings.empty()) std::fill_n(at(run->siblings.back()), run->bucket.size(), sum);
    } else if (const auto* pack = std::get_if<PackWeights>(&work)) {
      ++rank.parts_packed;
      rank.parts = pack->parts;
    } else if (const auto* add = std::get_if<AddVectors>(&work)) {
      std::transform(at(add->left), at(add->left + add->count), at(add->right), at(add->out),
                     [](const auto& left, const auto& right) {
                       return absl::StrCat("(", left, "+", right, ")");
                     });
    } else if (const auto* update = std::get_if<Update>(&work)) {
      rank.gradient.assign(at(update->sums), at(rank.list.stats + kStatsSize));
    } else if (before == kWaiting) {
      for (const auto& [peer, data, bytes] : std::get<Exchange>(work).sends) {
        wires_[{number, peer}].emplace_back(at(data), at(data + bytes));
        floats_sent_ += bytes / FloatPtr::kSize;
      }
      rank.progress[index] = kSent;
    } else {
      for (const auto& [peer, data, bytes] : std::get<Exchange>(work).receives) {
        std::deque<Block>& wire = wires_[{peer, number}];
        ASSERT_EQ(std::ssize(wire.front()) * FloatPtr::kSize, bytes);
        std::ranges::copy(wire.front(), at(data));
        wire.pop_front();
      }
    }
  }

  BatchSplit split_;
  std::vector<Range> shares_;
  std::mt19937& random_;
  NoProgram program_;
  std::vector<Rank> ranks_;
  std::map<std::pair<int, int>, std::deque<Block>> wires_;
  int64_t floats_sent_ = 0;
};

TEST(StepBuilder, AddsInOneTreeOnAnyNumberOfRanksAndStreams) {
  std::mt19937 random(1);
  for (int64_t leaves = 1; leaves <= 21; ++leaves) {
    const std::vector<std::string> expected(kSumsSize, TreeOver(0, leaves));
    for (int world_size = 1; world_size <= 9; ++world_size) {
      const BatchSplit split = {3 * leaves - static_cast<int64_t>(random() % 3), 3};
      std::vector<double> costs(world_size);
      for (double& cost : costs) cost = static_cast<double>(1 + random() % 4);
      for (const auto& gradient : StepSimulation(split, costs, random).Run()) {
        ASSERT_EQ(gradient, expected) << leaves << " leaves on " << world_size << " ranks";
      }
    }
  }
}

TEST(StepBuilder, WithoutExactnessAddsEveryMicroBatchWhicheverRanksAreIdle) {
  std::mt19937 random(3);
  std::string all;
  for (int64_t leaves = 1; leaves <= 9; ++leaves) {
    absl::StrAppend(&all, leaves > 1 ? "+" : "", leaves - 1);
    for (int world_size = 1; world_size <= 9; ++world_size) {
      std::vector<double> costs(world_size);
      for (double& cost : costs) cost = static_cast<double>(1 + random() % 8);
      for (auto gradient : StepSimulation({leaves, 1}, costs, random, Reduction::kRankSums).Run()) {
        for (std::string& sum : gradient)
          std::erase_if(sum, [](char sign) { return sign == '(' || sign == ')'; });
        ASSERT_EQ(gradient, std::vector(kSumsSize, all)) << world_size << " ranks";
      }
    }
  }
}

TEST(StepBuilder, AddressesMoreThanFourGigabytes) {
  constexpr int64_t kValues = int64_t{3} << 31;
  const NoProgram program;
  const CommandList list = BuildStep({.split = {2, 1},
                                      .shares = {{0, 1}, {1, 2}},
                                      .programs = {{1, &program}},
                                      .buckets = {{0, kValues}}});
  const Transfer& send = std::get<Exchange>(list.commands[1].work).sends.at(0);
  EXPECT_EQ(send.data, (list.sums + kValues / 2).address());
  EXPECT_EQ(send.bytes, 2 * kValues);
  EXPECT_GE(list.end.bytes, 6 * kValues);
}

TEST(StepBuilder, SendsNoMoreThanARingAllReduceAtPowersOfTwo) {
  std::mt19937 random(2);
  for (const int world_size : {2, 4, 8}) {
    StepSimulation simulation({32, 1}, std::vector<double>(world_size, 1), random,
                              Reduction::kExact, true);
    simulation.Run();
    EXPECT_EQ(simulation.floats_sent(), 2 * kSumsSize * (world_size - 1));
  }
}

TEST(ReducePlan, KeepsTheBusiestRankNearARingAllReduce) {
  constexpr int64_t kValues = 1 << 20;
  for (int ranks = 2; ranks <= 16; ++ranks) {
    const runtime::Subtrees subtrees =
        runtime::ExactSubtrees(BatchSplit{16, 1}.ShareOut(std::vector<double>(ranks, 1)));
    for (int rank = 0; rank < ranks; ++rank) {
      int64_t sent = 0;
      for (const auto& round : runtime::PlanAllReduce(subtrees, rank, {0, kValues}, {}).rounds) {
        for (const auto& send : round.sends) sent += send.count;
      }
      EXPECT_LE(sent, 1.35 * 2 * kValues * (ranks - 1) / ranks) << rank << " of " << ranks;
    }
  }
}

TEST(ReducePlan, SendsNoMoreBetweenHostsThanARingOfHostsWould) {
  constexpr int64_t kValues = 9 << 20;
  for (const auto& [count, each] : {std::pair(2, 8), {2, 3}, {4, 3}, {3, 4}}) {
    // Each host has 16 micro-batches, which are one subtree however its ranks share them.
    std::vector<Range> shares;
    runtime::ReduceTuning tuning = {.window = 1 << 16};
    for (int rank = 0; rank < count * each; ++rank) {
      const int64_t host = tuning.hosts.emplace_back(rank / each);
      shares.push_back(EvenShare({16 * host, 16 * host + 16}, each, rank % each));
    }
    std::vector<int64_t> sent(count);
    for (int rank = 0; rank < count * each; ++rank) {
      const auto plan =
          runtime::PlanAllReduce(runtime::ExactSubtrees(shares), rank, {0, kValues}, tuning);
      for (const auto& round : plan.rounds) {
        for (const auto& send : round.sends)
          sent[rank / each] += send.peer / each == rank / each ? 0 : send.count;
      }
    }
    EXPECT_EQ(sent, std::vector(count, 2 * kValues * (count - 1) / count)) << each << " on a host";
  }
}

}  // namespace
}  // namespace ddp::engine
