#include "worker/data/idx.h"

#include <zlib.h>

#include "common/files.h"
#include "tests/support/helpers.h"

namespace ddp {
namespace {

using namespace std::string_literals;

class Idx : public ::testing::Test {
 protected:
  absl::StatusOr<IdxArray> Read(const std::string& content) {
    return ReadIdx(folder_.Write("file", content));
  }

  std::vector<float> Values(const std::string& content) {
    const IdxArray array = Read(content).value();
    std::vector<float> values(Volume(array.shape));
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = array.At(i);
    return values;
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
  EXPECT_THAT(Read(bytes_)->shape, ElementsAre(2, 2));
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
  EXPECT_THAT(ErrorOf(Read("<html>Not found</html>")), HasSubstr("not an IDX file"));
  EXPECT_THAT(ErrorOf(Read("")), HasSubstr("is empty"));
  EXPECT_THAT(ErrorOf(Read("\0\0\x08\x01\0\0\0\0"s)), HasSubstr("holds no data"));
  EXPECT_THAT(ErrorOf(Read("\0\0\x0d\x01\0\0\0\x01\x7f\xc0\0\0"s)),
              HasSubstr("not a finite number"));
  EXPECT_THAT(ErrorOf(Read(Gzip("\0\0\x08\x03"s + std::string(12, '\xff')))),
              HasSubstr("truncated"));
  EXPECT_THAT(ErrorOf(ReadIdx(folder_.path())), HasSubstr("is a folder"));
}

}  // namespace
}  // namespace ddp
