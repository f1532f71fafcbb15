#include "common/os/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <map>
#include <sstream>
#include <thread>
#include <vector>

#include <absl/strings/numbers.h>

#include "common/base/stopwatch.h"
#include "common/os/files.h"

namespace ddp {

std::vector<pid_t> DescendantsOf(pid_t ancestor) {
  std::multimap<pid_t, pid_t> children;
  for (const std::string& name : ListFolder("/proc")) {
    pid_t pid = 0;
    if (!absl::SimpleAtoi(name, &pid)) continue;
    // "pid (name) state parent", where the name may hold anything.
    const std::string stat = ReadSystemFile("/proc/" + name + "/stat");
    std::istringstream rest(stat.substr(stat.rfind(')') + 1));
    char state = 0;
    if (pid_t parent = 0; rest >> state >> parent) children.emplace(parent, pid);
  }
  std::vector<pid_t> found = {ancestor};
  for (size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  return {found.begin() + 1, found.end()};
}

void AdoptOrphans() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

bool IsDying(pid_t pid) {
  constexpr uint64_t kSignaled = 0x400;  // The kernel's PF_SIGNALED.
  constexpr int kFieldsBeforeFlags = 6;  // After the name.
  const std::string stat = ReadSystemFile(absl::StrCat("/proc/", pid, "/stat"));
  std::istringstream rest(stat.substr(stat.rfind(')') + 1));
  std::string skipped;
  for (int field = 0; field < kFieldsBeforeFlags; ++field) rest >> skipped;
  uint64_t flags = 0;
  return rest >> flags && (flags & kSignaled) != 0;
}

bool IsHeld(pid_t thread) {
  const std::string stat = ReadSystemFile(absl::StrCat("/proc/", thread, "/stat"));
  char state = 0;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state;
  return state == 't' || state == 'T' || state == 'D';
}

bool Handles(pid_t pid, int signal) {
  const std::string status = ReadSystemFile(absl::StrCat("/proc/", pid, "/status"));
  const size_t line = status.find("SigCgt:");
  if (line == std::string::npos) return false;
  const uint64_t caught = std::strtoull(&status[status.find(':', line) + 1], nullptr, 16);
  return (caught >> (signal - 1) & 1) != 0;
}

void KillDescendants() {
  constexpr double kPatienceSeconds = 5;  // One that is stuck in the kernel may never end.
  for (const Stopwatch watch; watch.Seconds() < kPatienceSeconds;) {
    pid_t reaped = 0;
    while ((reaped = waitpid(-1, nullptr, WNOHANG)) > 0) {
    }
    if (reaped < 0) return;
    for (const pid_t pid : DescendantsOf(getpid())) kill(pid, SIGKILL);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace ddp
