#include "common/job/object_path.h"

#include <algorithm>

#include <absl/strings/ascii.h>

#include "common/base/text.h"
#include "common/os/files.h"

namespace ddp {

absl::StatusOr<ObjectPath> ObjectPath::Parse(absl::string_view path) {
  constexpr size_t kLongestKey = 1024;
  absl::string_view rest = path.substr(5);
  while (!rest.empty() && rest.back() == '/') rest.remove_suffix(1);
  const size_t slash = std::min(rest.find('/'), rest.size());
  ObjectPath parsed = {std::string(rest.substr(0, slash)),
                       std::string(absl::ClippedSubstr(rest, slash + 1))};
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  if (parsed.bucket.empty() || !absl::ascii_isalnum(parsed.bucket[0]) ||
      !std::ranges::all_of(parsed.bucket, fits))
    return BadInput(
        "does not begin with a bucket's name. Write it as s3://BUCKET/KEY, and give no credentials "
        "in it.");
  if (parsed.key.size() > kLongestKey || !(parsed.key.empty() || IsPlainRelativePath(parsed.key)))
    return BadInput("has a key of more than ", kLongestKey,
                    " bytes, or with a part that is empty, . or .. . Name the object plainly.");
  return parsed;
}

std::vector<std::pair<std::string, std::string*>> InputPathsOf(v1::JobSpec& spec) {
  std::vector<std::pair<std::string, std::string*>> paths = {{"model", spec.mutable_model()},
                                                             {"init", spec.mutable_init()}};
  const auto add = [&](const std::string& key, v1::DataFiles& files) {
    for (std::string& path : *files.mutable_inputs()) paths.emplace_back(key + ".inputs", &path);
    paths.emplace_back(key + ".labels", files.mutable_labels());
    for (std::string& path : *files.mutable_label_shards())
      paths.emplace_back(key + ".labels", &path);
  };
  if (spec.data().has_train()) add("data.train", *spec.mutable_data()->mutable_train());
  if (spec.data().has_validation())
    add("data.validation", *spec.mutable_data()->mutable_validation());
  if (spec.data().has_test()) add("data.test", *spec.mutable_data()->mutable_test());
  std::erase_if(paths, [](const auto& entry) { return entry.second->empty(); });
  return paths;
}

bool UsesObjects(v1::JobSpec spec) {
  return IsObjectPath(spec.output()) ||
         std::ranges::any_of(InputPathsOf(spec),
                             [](const auto& entry) { return IsObjectPath(*entry.second); });
}

}  // namespace ddp
