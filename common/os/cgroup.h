#pragma once

#include <string>
#include <vector>

namespace ddp {

// The folders of this process's cgroup and its ancestors, version 1 or 2, where `controller`'s
// limits may stand. `root` is put before /proc and /sys.
std::vector<std::string> CgroupFolders(const std::string& controller, const std::string& root = "");

}  // namespace ddp
