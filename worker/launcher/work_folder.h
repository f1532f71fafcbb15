#pragma once

#include <filesystem>
#include <map>

#include "common/os/files.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {

// A job's shipped folder, unpacked once for all of a host's workers.
class WorkFolder {
 public:
  // Files that are there already stay, since an earlier start of the command may have changed them.
  static absl::StatusOr<WorkFolder> Unpack(const std::string& run_id,
                                           const v1::ShippedFolder& shipped);

  const std::filesystem::path& path() const { return path_; }

  // The files that are new or changed, up to `limit` of them, without Python's caches.
  std::vector<std::string> Written(size_t limit) const;

  // The last user removes the shipped files that have not changed. Returns whether that was this
  // one, and the command left something behind.
  bool Leave();

 private:
  bool IsAsShipped(const std::string& name) const;

  std::filesystem::path path_;
  std::map<std::string, std::string> digests_;  // By relative path.
  UniqueFd in_use_;
};

}  // namespace ddp
