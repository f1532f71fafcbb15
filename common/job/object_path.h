#pragma once

#include <string>
#include <vector>

#include "common/base/status.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

inline bool IsObjectPath(absl::string_view path) { return path.substr(0, 5) == "s3://"; }

// s3://bucket/key, without a slash at its end.
struct ObjectPath {
  static absl::StatusOr<ObjectPath> Parse(absl::string_view path);

  std::string ToString() const {
    return absl::StrCat("s3://", bucket, key.empty() ? "" : "/", key);
  }
  // What the keys under it begin with.
  std::string Prefix() const { return key.empty() ? "" : key + "/"; }
  ObjectPath operator/(absl::string_view name) const {
    return {bucket, absl::StrCat(Prefix(), name)};
  }
  bool Contains(const ObjectPath& other) const {
    return bucket == other.bucket && (key == other.key || other.key.starts_with(Prefix()));
  }

  std::string bucket;
  std::string key;
};

// Each path that the job reads, after its key in the job file.
std::vector<std::pair<std::string, std::string*>> InputPathsOf(v1::JobSpec& spec);

bool UsesObjects(v1::JobSpec spec);

}  // namespace ddp
