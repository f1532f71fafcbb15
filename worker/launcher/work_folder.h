#pragma once

#include <filesystem>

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

  // The last user removes the shipped files that have not changed. Returns whether that was this
  // one, and the command left something behind.
  bool Leave();

 private:
  std::filesystem::path path_;
  std::vector<std::pair<std::string, std::string>> digests_;  // By relative path.
  UniqueFd in_use_;
};

}  // namespace ddp
