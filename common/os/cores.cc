#include "common/os/cores.h"

#include <sched.h>

#include <algorithm>
#include <set>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/os/cgroup.h"
#include "common/os/files.h"

namespace ddp {
namespace {

std::optional<double> QuotaIn(const std::string& folder) {
  std::string text = ReadSystemFile(folder + "/cpu.max");
  if (text.empty()) {
    text = absl::StrCat(ReadSystemFile(folder + "/cpu.cfs_quota_us"), " ",
                        ReadSystemFile(folder + "/cpu.cfs_period_us"));
  }
  const std::pair<std::string, std::string> words = absl::StrSplit(text, ' ');
  double quota = 0;
  double period = 0;
  if (!absl::SimpleAtod(words.first, &quota) || !absl::SimpleAtod(words.second, &period) ||
      quota <= 0 || period <= 0) {
    return std::nullopt;
  }
  return quota / period;
}

}  // namespace

std::vector<int> AllowedCores() {
  cpu_set_t set;
  CPU_ZERO(&set);
  sched_getaffinity(0, sizeof set, &set);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

absl::Status PinToCores(const std::vector<int>& cores) {
  const std::vector<int> allowed = AllowedCores();
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int core : cores) {
    if (!std::binary_search(allowed.begin(), allowed.end(), core)) {
      return BadInput("this process may not use core ", core, ". Choose among ",
                      absl::StrJoin(allowed, ","), ".");
    }
    CPU_SET(core, &set);
  }
  if (sched_setaffinity(0, sizeof set, &set) != 0) return SystemError("cannot choose cores");
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int>> ParseCoreList(absl::string_view text) {
  std::set<int> cores;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> ends = absl::StrSplit(item, '-');
    int first = 0;
    int last = 0;
    if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &first) ||
        !absl::SimpleAtoi(ends.back(), &last) || first > last || last >= CPU_SETSIZE) {
      return BadInput(Quoted(text), " is not a list of cores. Write it like 0-3,8.");
    }
    for (int core = first; core <= last; ++core) cores.insert(core);
  }
  return std::vector<int>(cores.begin(), cores.end());
}

std::optional<double> CpuQuota(const std::string& root) {
  std::optional<double> tightest;
  for (const std::string& folder : CgroupFolders("cpu", root)) {
    const std::optional<double> quota = QuotaIn(folder);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

int UsableCores() {
  const auto allowed = static_cast<double>(AllowedCores().size());
  return std::max(1, static_cast<int>(std::min(allowed, CpuQuota().value_or(allowed))));
}

}  // namespace ddp
