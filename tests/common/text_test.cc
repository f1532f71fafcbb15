#include "common/base/text.h"

#include "tests/support/helpers.h"

namespace ddp {
namespace {

TEST(Printable, KeepsTextAndDisarmsTheRest) {
  EXPECT_EQ(Printable("größe 模型 🙂"), "größe 模型 🙂");
  EXPECT_EQ(Printable("a\x1b[2J\nb"), "a\\x1b[2J\\x0ab");
  EXPECT_EQ(Printable("\xc2\x9b"), "\\xc2\\x9b");  // A one-character escape.
  EXPECT_EQ(Printable("\xff\xed\xa0\x80\xe2"), "\\xff\\xed\\xa0\\x80\\xe2");  // Not UTF-8.
  EXPECT_EQ(Printable(Printable("\t")), "\\x09");
}

TEST(Suggestion, OffersTheCloseChoiceOrAllOfThem) {
  EXPECT_EQ(Suggestion("epoch", {"epochs", "steps"}), "Did you mean \"epochs\"?");
  EXPECT_EQ(Suggestion("banana", {"epochs", "steps"}), "Use one of: epochs, steps.");
}

TEST(Formats, ReadWell) {
  EXPECT_EQ(WithCommas(-123456), "-123,456");
  EXPECT_EQ(Count(1, "class"), "1 class");
  EXPECT_EQ(Count(1000, "micro-batch"), "1,000 micro-batches");
  EXPECT_EQ(FormatBytes(47'040'000), "47.0 MB");
  EXPECT_EQ(FormatSeconds(185), "3m05s");
}

}  // namespace
}  // namespace ddp
