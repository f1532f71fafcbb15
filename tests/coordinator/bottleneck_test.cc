#include "coordinator/core/bottleneck.h"

#include <array>

#include "tests/support/helpers.h"

namespace ddp::coordinator {
namespace {

// Each member's seconds computing, loading and waiting, and its micro-batches.
std::string NameOf(const std::vector<std::array<int, 4>>& members, int stages = 0) {
  v1::Job job;
  for (int stage = 0; stage < stages; ++stage) job.mutable_plan()->add_stages("");
  for (const auto& [compute, load, wait, pieces] : members) {
    v1::Member& member = *job.add_members();
    member.set_rank(job.members_size() - 1);
    member.set_worker(absl::StrCat("w", member.rank()));
    member.mutable_times()->set_compute_seconds(compute);
    member.mutable_times()->set_load_seconds(load);
    member.mutable_times()->set_wait_seconds(wait);
    member.mutable_times()->set_micro_batches(pieces);
  }
  return NameBottleneck(job);
}

TEST(Bottleneck, IsWhatTakesTheTime) {
  using ::testing::StartsWith;
  EXPECT_EQ(NameOf({{0, 0, 0, 0}}), "");
  EXPECT_THAT(NameOf({{95, 1, 4, 4}, {94, 1, 5, 4}}), StartsWith("compute"));
  EXPECT_THAT(NameOf({{40, 55, 5, 4}, {40, 55, 5, 4}}), StartsWith("input, with 55%"));
  EXPECT_THAT(NameOf({{50, 0, 50, 4}, {50, 0, 50, 4}}), StartsWith("communication, with 50%"));
  EXPECT_THAT(NameOf({{90, 0, 10, 6}, {90, 0, 10, 2}}),
              StartsWith("a straggler. Worker w1 takes 3.0 times"));
  EXPECT_THAT(NameOf({{99, 0, 1, 1}, {1, 0, 99, 0}}), StartsWith("idle workers: 1 of 2"));
  EXPECT_THAT(NameOf({{30, 0, 70, 8}, {90, 0, 10, 8}}, 2),
              StartsWith("an uneven pipeline. Rank 1"));
  EXPECT_THAT(NameOf({{60, 0, 40, 2}, {60, 0, 40, 2}}, 2), HasSubstr("more micro-batches"));
}

}  // namespace
}  // namespace ddp::coordinator
