#include "client/ui/comparison.h"

#include "tests/support/helpers.h"

namespace ddp {
namespace {

// One worker does 100 samples a second at each batch, and two do `rates`.
v1::Comparison Compared(const std::map<int64_t, double>& rates) {
  v1::Comparison comparison;
  for (const auto& [batch, rate] : rates) {
    for (const int workers : {1, 2}) {
      auto& trial = *comparison.add_trials();
      trial.set_strategy("ddp");
      trial.set_workers(workers);
      trial.set_global_batch(batch);
      trial.set_samples_per_second(workers == 1 ? 100 : rate);
    }
  }
  DrawConclusions(comparison);
  return comparison;
}

TEST(Comparison, SaysFromWhichBatchMoreWorkersPay) {
  EXPECT_THAT(
      Compared({{4, 120}, {8, 70}, {16, 103}, {64, 150}, {256, 190}}).findings(),
      ElementsAre(HasSubstr("ddp on 2 workers is fastest: 1.20"),
                  HasSubstr("one worker is fastest"), HasSubstr("about as fast"), HasSubstr("1.50"),
                  HasSubstr("1.90"), HasSubstr("pay from 64 on"), HasSubstr("same weights")));
  EXPECT_THAT(Compared({{8, 70}}).findings(1), HasSubstr("do not pay"));
}

TEST(Comparison, ReadsSizesAsPeopleWriteThem) {
  EXPECT_EQ(ParseBytes("20GB"), 20'000'000'000);
  EXPECT_EQ(ParseBytes(" 1.5 gib"), 3 << 29);
  EXPECT_EQ(ParseBytes("2Mi"), 2 << 20);
  EXPECT_EQ(ParseBytes("25Gbit"), 3'125'000'000);
  for (const char* wrong : {"", "GB", "-1GB", "nan", "1e30", "20 gigs", "1,5GB"})
    EXPECT_EQ(ParseBytes(wrong), std::nullopt) << wrong;
}

}  // namespace
}  // namespace ddp
