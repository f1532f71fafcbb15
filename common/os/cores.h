#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace ddp {

// The cores that this process may run on.
std::vector<int> AllowedCores();

// Restricts the calling thread, and what it starts later, to `cores`.
absl::Status PinToCores(const std::vector<int>& cores);

// Reads "0-3,8".
absl::StatusOr<std::vector<int>> ParseCoreList(absl::string_view text);

// The tightest CPU quota of this process's cgroup (v1 or v2) and its ancestors, in cores.
// `root` is put before /proc and /sys.
std::optional<double> CpuQuota(const std::string& root = "");

// How many threads can compute at once: the allowed cores, capped by the quota. At least 1.
int UsableCores();

}  // namespace ddp
