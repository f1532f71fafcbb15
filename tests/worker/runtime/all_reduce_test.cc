#include "worker/runtime/comm/all_reduce.h"

#include <bit>
#include <numeric>
#include <random>

#include "tests/support/helpers.h"
#include "tests/support/post_office.h"
#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::runtime {
namespace {

constexpr size_t kSizes[] = {1, 0, 700, 3, 1029};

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

void CheckSum(const Party& party, int64_t leaves, int64_t chunk) {
  std::vector<Range> shares;
  std::deque<std::vector<float>> memory;
  std::vector<Arrays<float>> roots;
  for (const int rank : party.ranks) {
    shares.push_back(EvenShare({0, leaves}, std::ssize(party.ranks), std::ssize(shares)));
    if (rank != party.own_rank) continue;
    for (const Range root :
         shares.back().empty() ? std::vector<Range>{{0, 1}} : RootsOf(shares.back(), leaves)) {
      roots.emplace_back();
      for (size_t array = 0; array < std::size(kSizes); ++array)
        roots.back().emplace_back(memory.emplace_back(TreeSum(root, array)));
    }
  }
  const std::vector<double> factors = {1, 1, 0.5, 2, 1};
  ASSERT_EQ(AllReduce(party, shares, roots, factors, chunk), absl::OkStatus());
  for (size_t array = 0; array < std::size(kSizes); ++array) {
    std::vector<float> expected = TreeSum({0, leaves}, array);
    for (float& value : expected) value *= static_cast<float>(factors[array]);
    EXPECT_EQ(memory[array], expected) << leaves << " leaves, array " << array;
  }
}

void CheckBytes(const Party& party) {
  const auto text_of = [](int rank) {
    return std::string(rank * 503, static_cast<char>('a' + rank));
  };
  const std::vector<std::string> all = AllGatherBytes(party, text_of(party.own_rank)).value();
  for (size_t i = 0; i < all.size(); ++i) EXPECT_EQ(all[i], text_of(party.ranks[i]));
  Party reversed = party;
  std::reverse(reversed.ranks.begin(), reversed.ranks.end());
  std::string bytes = text_of(party.own_rank);
  ASSERT_EQ(BroadcastBytes(reversed, bytes), absl::OkStatus());
  EXPECT_EQ(bytes, text_of(party.ranks.back()));
}

TEST(HostSum, AddsInTheTreesOrderAmongAnyRanks) {
  for (const std::vector<int>& ranks : {std::vector{0, 1}, {0, 2, 3}, {0, 1, 2, 3, 4}}) {
    PostOffice::RunRanks({3, 2}, [&](const Membership& membership) {
      const auto group = HostProcessGroup::Join(membership).value();
      const Party party = {ranks, membership.rank,
                           std::bind_front(&HostProcessGroup::Exchange, group.get())};
      if (std::count(ranks.begin(), ranks.end(), membership.rank) > 0) {
        for (const int64_t leaves : {1, 2, 3, 7, 8, 13})
          CheckSum(party, leaves, leaves % 2 == 0 ? 100 : 5000);
        CheckBytes(party);
      }
      EXPECT_EQ(membership.Barrier(), absl::OkStatus());
    });
  }
}

}  // namespace
}  // namespace ddp::runtime
