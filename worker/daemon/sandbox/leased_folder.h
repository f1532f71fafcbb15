#pragma once

#include "common/os/files.h"

namespace ddp {

// A ScratchFolder that another worker removes if this one is killed. Its owner keeps a lock on a
// file beside it.
class LeasedFolder {
 public:
  static absl::StatusOr<LeasedFolder> Create(const std::string& parent);
  static void RemoveAbandoned(const std::string& parent);

  const std::string& path() const { return folder_.path(); }
  // Thread-safe.
  void Remove() const;

 private:
  ScratchFolder folder_;
  UniqueFd lease_;
};

}  // namespace ddp
