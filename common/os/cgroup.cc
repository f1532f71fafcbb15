#include "common/os/cgroup.h"

#include <filesystem>
#include <set>

#include <absl/strings/str_split.h>

#include "common/os/files.h"

namespace ddp {

std::vector<std::string> CgroupFolders(const std::string& controller, const std::string& root) {
  std::vector<std::string> folders;
  const std::string memberships = ReadSystemFile(root + "/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(memberships, '\n')) {
    // "id:controllers:path", where version 2 lists no controllers.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    const std::set<std::string> listed = absl::StrSplit(fields[1], ',', absl::SkipEmpty());
    if (!listed.empty() && !listed.contains(controller)) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (listed.empty() ? "" : "/" + controller);
    // A container may see only its own group, as the mount's root. The walk ends there too.
    for (std::filesystem::path group = fields[2];; group = group.parent_path()) {
      folders.push_back(mount + group.string());
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

}  // namespace ddp
