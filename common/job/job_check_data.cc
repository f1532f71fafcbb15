#include <cmath>

#include "common/job/checker.h"

namespace ddp {
namespace {

constexpr int kMaxChannels = 4096;
constexpr int64_t kLongestSide = 16384;
constexpr int64_t kLongestContext = 1 << 20;

void CheckFiles(Checker& check, const std::string& key, const v1::DataFiles& files) {
  check.Require(!files.inputs().empty(), key + ".inputs",
                "is missing. Give the path of the samples.");
  for (const std::string& path : files.inputs()) check.Path(key + ".inputs", path, "the samples");
  if (!files.labels().empty()) check.Path(key + ".labels", files.labels(), "the labels");
  for (const std::string& path : files.label_shards())
    check.Path(key + ".labels", path, "the labels");
  check.Require(files.labels().empty() || files.label_shards().empty(), key + ".label_shards",
                "is given along with labels. Remove one.");
}

void CheckNormalization(Checker& check, const v1::Normalization& normalize) {
  check.Require(std::max(normalize.mean_size(), normalize.std_size()) <= kMaxChannels,
                "data.normalize", "has more than ", kMaxChannels, " values. Give one a channel.");
  for (const double mean : normalize.mean()) {
    check.Require(std::abs(mean) <= FLT_MAX, "data.normalize.mean", "holds ", mean,
                  ". Use finite numbers.");
  }
  for (const double deviation : normalize.std()) {
    check.Require(deviation >= FLT_MIN && deviation <= FLT_MAX, "data.normalize.std", "holds ",
                  deviation, ". Use finite numbers above 0.");
  }
}

void CheckSides(Checker& check, const std::string& key,
                const google::protobuf::RepeatedField<int64_t>& sides) {
  check.Require(sides.size() <= 2, key, "has ", sides.size(),
                " numbers. Give one, or [height, width].");
  for (const int64_t side : sides) check.Between(key, side, 1, kLongestSide);
}

void CheckTokens(Checker& check, v1::TokenOptions& tokens) {
  check.Between("data.tokens.context", tokens.context(), 1, kLongestContext);
  if (tokens.stride() == 0) tokens.set_stride(tokens.context());
  check.Between("data.tokens.stride", tokens.stride(), 1, kLongestContext);
  check.Choose("data.tokens.dtype", *tokens.mutable_dtype(),
               {"uint16", "uint8", "uint32", "int32", "int64"});
}

}  // namespace

void CheckData(Checker& check, v1::DataSpec& data) {
  CheckFiles(check, "data.train", data.train());
  if (data.has_test()) CheckFiles(check, "data.test", data.test());
  if (data.has_validation()) CheckFiles(check, "data.validation", data.validation());
  check.Share("data.validation_split", data.validation_split(), 0.5);
  check.Require(!data.has_validation() || data.validation_split() == 0, "data.validation_split",
                "is given along with data.validation. Remove one.");
  CheckNormalization(check, data.normalize());
  CheckSides(check, "data.resize", data.resize());
  CheckSides(check, "data.crop", data.crop());
  check.Between("data.augment.padding", data.augment().padding(), 0, kLongestSide);
  if (data.augment().padding() > 0) data.mutable_augment()->set_random_crop(true);
  if (data.has_tokens()) CheckTokens(check, *data.mutable_tokens());
  check.Choose("data.on_bad_sample", *data.mutable_on_bad_sample(), {"fail", "skip"});
}

}  // namespace ddp
