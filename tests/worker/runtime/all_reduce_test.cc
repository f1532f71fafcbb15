#include "worker/runtime/comm/all_reduce.h"

#include <bit>
#include <numeric>
#include <random>

#include "tests/support/helpers.h"
#include "tests/support/post_office.h"
#include "worker/runtime/comm/collectives.h"
#include "worker/runtime/comm/host_process_group.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::runtime {
namespace {

constexpr size_t kSizes[] = {1, 0, 700, 3, 170'029};  // The last takes several windows on one host.

// Magnitudes differ widely, so that another order of additions gives other bits.
std::vector<float> Leaf(int64_t leaf, size_t array) {
  std::mt19937 random(leaf * 10 + array);
  std::vector<float> values(kSizes[array]);
  for (float& value : values)
    value = static_cast<float>(random()) / static_cast<float>(1 << random() % 24) - 9e4F;
  return values;
}

std::vector<float> TreeSum(Range leaves, size_t array) {
  if (leaves.size() == 1) return Leaf(leaves.first, array);
  const int64_t middle =
      leaves.first + static_cast<int64_t>(std::bit_floor<uint64_t>(leaves.size() - 1));
  std::vector<float> sum = TreeSum({leaves.first, middle}, array);
  const std::vector<float> right = TreeSum({middle, leaves.end}, array);
  std::transform(sum.begin(), sum.end(), right.begin(), sum.begin(), std::plus());
  return sum;
}

void CheckSum(ProcessGroup& group, const std::vector<int>& ranks, int64_t leaves) {
  std::vector<Range> shares;
  std::deque<std::vector<float>> memory;
  std::vector<Arrays<float>> roots;
  for (const int rank : ranks) {
    shares.push_back(EvenShare({0, leaves}, std::ssize(ranks), std::ssize(shares)));
    if (rank != group.rank()) continue;
    for (const Range root :
         shares.back().empty() ? std::vector<Range>{{0, 1}} : RootsOf(shares.back(), leaves)) {
      roots.emplace_back();
      for (size_t array = 0; array < std::size(kSizes); ++array)
        roots.back().emplace_back(memory.emplace_back(TreeSum(root, array)));
    }
  }
  const std::vector<double> factors = {1, 1, 0.5, 2, 1};
  ASSERT_EQ(AllReduce(group, ranks, shares, roots, factors), absl::OkStatus());
  for (size_t array = 0; array < std::size(kSizes); ++array) {
    std::vector<float> expected = TreeSum({0, leaves}, array);
    for (float& value : expected) value *= static_cast<float>(factors[array]);
    EXPECT_EQ(memory[array], expected) << leaves << " leaves, array " << array;
  }
}

void CheckMessages(ProcessGroup& group, std::vector<int> ranks) {
  const auto text_of = [](int rank) {
    return std::string(rank * 503, static_cast<char>('a' + rank));
  };
  std::vector<std::string> all(ranks.size());
  std::ranges::transform(ranks, all.begin(), text_of);
  const std::string own = text_of(group.rank());
  EXPECT_EQ(AllGather(group, ranks, own).value(), all);
  if (group.rank() != ranks[0]) all.clear();
  EXPECT_EQ(Gather(group, ranks, own).value(), all);
  std::ranges::reverse(ranks);
  EXPECT_EQ(Broadcast(group, ranks, own).value(), text_of(ranks[0]));
}

TEST(Collectives, AddInTheTreesOrderAndDeliverMessagesAmongAnyRanks) {
  for (const std::vector<int>& hosts : {std::vector{5}, {3, 2}, {1, 3, 1}}) {
    PostOffice::RunRanks(hosts, [&](const Membership& membership) {
      const auto group = JoinHostProcessGroup(membership).value();
      for (const std::vector<int>& ranks : {std::vector{0, 1}, {0, 2, 3}, {0, 1, 2, 3, 4}}) {
        if (std::ranges::count(ranks, membership.rank) == 0) continue;
        for (const int64_t leaves : {1, 2, 3, 7, 8, 13}) CheckSum(*group, ranks, leaves);
        CheckMessages(*group, ranks);
      }
      EXPECT_EQ(Barrier(*group), absl::OkStatus());
    });
  }
}

}  // namespace
}  // namespace ddp::runtime
