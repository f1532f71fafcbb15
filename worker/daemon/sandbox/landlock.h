#pragma once

#include <string>

#include "common/os/files.h"

namespace ddp {

// The folders to which the kernel confines a child, whatever links it follows.
class Landlock {
 public:
  static bool IsAvailable();

  // It begins with what any program needs: the system's programs, settings and devices.
  // `secrets` are files and folders to leave out of those.
  explicit Landlock(std::vector<std::string> secrets);

  // A path that does not exist is skipped.
  void Allow(const std::string& path, bool writing);

  // For reading, but without the secrets.
  void AllowSystem(const std::string& path);

  int fd() const { return ruleset_.get(); }

 private:
  void Add(const std::string& path, uint64_t rights);

  std::vector<std::string> secrets_;
  uint64_t all_rights_;
  UniqueFd ruleset_;
};

}  // namespace ddp
