

#include "tests/support/data.h"

#include <zlib.h>

#include "common/os/files.h"

namespace ddp::engine {
namespace {

using namespace std::string_literals;

class Idx : public ::testing::Test {
 protected:
  absl::StatusOr<Dataset> Read(const std::string& content) {
    return LoadInputs(folder_.Write("file", content));
  }

  std::vector<float> Values(const std::string& content) {
    return ValuesOf(Read(content).value(), 0);
  }

  std::string Gzip(const std::string& content) {
    const std::string path = folder_.path() + "/zipped";
    gzFile file = gzopen(path.c_str(), "wb");
    gzfwrite(content.data(), 1, content.size(), file);
    gzclose(file);
    return ReadFile(path, 1000).value();
  }

  const std::string bytes_ = "\0\0\x08\x02\0\0\0\x02\0\0\0\x02\x01\x02\x03\xff"s;
  TempFolder folder_;
};

TEST_F(Idx, ReadsPlainAndGzippedFilesWhateverTheirName) {
  EXPECT_THAT(Read(bytes_)->fields()[0].array.shape, ElementsAre(2, 2));
  EXPECT_THAT(Values(bytes_), ElementsAre(1, 2, 3, 255));
  EXPECT_THAT(Values(Gzip(bytes_)), ElementsAre(1, 2, 3, 255));
  EXPECT_THAT(Values(Gzip(bytes_.substr(0, 5)) + Gzip(bytes_.substr(5))),
              ElementsAre(1, 2, 3, 255));
}

TEST_F(Idx, ReadsEveryElementTypeBigEndian) {
  EXPECT_THAT(Values("\0\0\x09\x01\0\0\0\x01\xfe"s), ElementsAre(-2));
  EXPECT_THAT(Values("\0\0\x0b\x01\0\0\0\x01\x01\x02"s), ElementsAre(258));
  EXPECT_THAT(Values("\0\0\x0c\x01\0\0\0\x01\xff\xff\xff\xfd"s), ElementsAre(-3));
  EXPECT_THAT(Values("\0\0\x0d\x01\0\0\0\x01\x3f\xc0\0\0"s), ElementsAre(1.5));
  EXPECT_THAT(Values("\0\0\x0e\x01\0\0\0\x01\xc0\x04\0\0\0\0\0\0"s), ElementsAre(-2.5));
}

TEST_F(Idx, NoticesACutAtAnyByte) {
  for (const std::string& whole : {bytes_, Gzip(bytes_)}) {
    for (size_t length = 1; length < whole.size(); ++length) {
      EXPECT_THAT(ErrorOf(Read(whole.substr(0, length))), HasSubstr("/file is truncated"))
          << length;
    }
  }
}

TEST_F(Idx, RefusesWhatItCannotTrust) {
  std::string flipped = Gzip(bytes_);
  flipped[flipped.size() - 6] ^= 1;
  EXPECT_THAT(ErrorOf(Read(flipped)), HasSubstr("damaged gzip"));
  EXPECT_THAT(ErrorOf(Read(bytes_ + "x")), HasSubstr("more data than its header declares"));
  EXPECT_THAT(ErrorOf(Read("<html>Not found</html>")), HasSubstr("in no known format"));
  EXPECT_THAT(ErrorOf(Read("")), HasSubstr("is empty"));
  EXPECT_THAT(ErrorOf(Read("\0\0\x08\x01\0\0\0\0"s)), HasSubstr("holds no data"));
  EXPECT_THAT(ErrorOf(Read("\0\0\x0d\x01\0\0\0\x01\x7f\xc0\0\0"s)),
              HasSubstr("not a finite number"));
  EXPECT_THAT(ErrorOf(Read(Gzip("\0\0\x08\x03"s + std::string(12, '\xff')))),
              HasSubstr("truncated"));
}

class Csv : public ::testing::Test {
 protected:
  absl::StatusOr<Dataset> Read(const std::string& content) {
    return LoadInputs(folder_.Write("table.CSV", content), spec_, true);
  }

  v1::DataSpec spec_;
  TempFolder folder_;
};

TEST_F(Csv, ReadsWhatSpreadsheetsAndLibrariesWrite) {
  std::string utf16 = "\xff\xfe";
  for (const char c : "a\tlabel\tb\r\n1.5\tdog\t2\r\n-3\tcat\t40\r\n"s) utf16 += {c, '\0'};
  for (const std::string& content :
       {"a,label,b\n1.5,dog,2\n-3,cat,4e1"s,
        "\xef\xbb\xbf"s + "a,Label,b\r\n1.5,dog,2\r\n\r\n-3,cat,40\r\n,,\r\n",
        "a;label;b\r1,5;dog;2\r-3;cat;40\r"s, "sep=;\na;label;b;\n1,5;dog;2;\n-3;cat;40;\n"s,
        ",a,label,b\n0,1.5,dog,2\n1,-3,cat,40\n"s,
        "\"a\", \"label\" , \"b,\n\"\"x\"\"\"\n\"1.5\", dog , +2\n-3,\"cat\",40\n"s, utf16}) {
    SCOPED_TRACE(content);
    const Dataset data = Must(Read(content));
    EXPECT_THAT(ValuesOf(data, 0), ElementsAre(1.5, 2, -3, 40));
    EXPECT_THAT(ValuesOf(data, 1), ElementsAre(1, 0));
    EXPECT_THAT(data.source().schema.classes, ElementsAre("cat", "dog"));
  }
}

TEST_F(Csv, NamesTheLineAndTheColumnOfABadCell) {
  for (const char* cell : {"", "nan", "1e99", "x", "\"1,000\"", "5%"}) {
    EXPECT_THAT(ErrorOf(Read(absl::StrCat("a,y\n\"1\n\",0\n\n", cell, ",1\n"))),
                HasSubstr("table.CSV:5: the column \"a\" holds"));
  }
  EXPECT_THAT(ErrorOf(Read("a,y\n1,0\n1,O\n")), HasSubstr(":3: the column \"y\" holds \"O\""));
  EXPECT_THAT(ErrorOf(Read("a,y\n1,0,2\n")), HasSubstr(":2: the row has 3 cells"));
  EXPECT_THAT(ErrorOf(Read("a,y\n\"1,0\n")), HasSubstr(":2: a quote is never closed"));
  EXPECT_THAT(ErrorOf(Read("1,2\n3,4\n")), HasSubstr("the first line must name the columns"));
  spec_.set_on_bad_sample("skip");
  const Dataset data = Must(Read("a,y\n1,0\nx,1\n2\n3,1\n"));
  EXPECT_THAT(ValuesOf(data, 0), ElementsAre(1, 3));
  EXPECT_EQ(data.source().skipped, 2);
}

TEST_F(Csv, HoldingBackPutsEachSampleOnOneSide) {
  std::string content = "a,y\n0,0\n";
  for (int count = 2; count < 60; ++count) {
    content += "0,0\n";
    for (const double share : {0.3, 0.41, 0.5}) {
      Dataset train = Must(Read(content));
      const Dataset held = Must(train.HoldBack(share));
      std::vector<int> uses(count);
      for (const Dataset& side : {train, held}) {
        for (int64_t i = 0; i < side.size(); ++i) ++uses.at(side.RowOf(i));
      }
      ASSERT_EQ(uses, std::vector<int>(count, 1)) << count << " samples, share " << share;
      EXPECT_NEAR(static_cast<double>(held.size()), share * count, 0.5);
    }
  }
}

}  // namespace
}  // namespace ddp::engine
