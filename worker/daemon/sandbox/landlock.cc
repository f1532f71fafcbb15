#include "worker/daemon/sandbox/landlock.h"

#include <fcntl.h>
#include <linux/landlock.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace ddp {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kTruncate = uint64_t{1} << 14;  // Since Landlock 3, and later than our headers.
constexpr uint64_t kRead =
    LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | LANDLOCK_ACCESS_FS_READ_DIR;
constexpr uint64_t kOverwrite = LANDLOCK_ACCESS_FS_WRITE_FILE | kTruncate;
constexpr uint64_t kForFiles =
    LANDLOCK_ACCESS_FS_EXECUTE | LANDLOCK_ACCESS_FS_READ_FILE | kOverwrite;

int64_t Version() {
  return syscall(SYS_landlock_create_ruleset, nullptr, 0, LANDLOCK_CREATE_RULESET_VERSION);
}

}  // namespace

// The first version forbids moving a file between folders, which is how every output is written.
bool Landlock::IsAvailable() { return Version() >= 2; }

Landlock::Landlock(std::vector<std::string> secrets)
    : secrets_(std::move(secrets)), all_rights_((Version() >= 3 ? 2 * kTruncate : kTruncate) - 1) {
  const landlock_ruleset_attr handled = {all_rights_};
  ruleset_ =
      UniqueFd(static_cast<int>(syscall(SYS_landlock_create_ruleset, &handled, sizeof handled, 0)));
  for (const char* path : {"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/sys", "/run/nvidia",
                           "/run/systemd/resolve"})
    AllowSystem(path);
  for (const char* path : {"", "../lib"}) AllowSystem(BesideProgram(path));
  // CUDA writes to its devices, and names its threads in /proc.
  for (const char* path : {"/dev", "/proc"}) Add(path, kRead | kOverwrite);
  Allow("/dev/shm", true);
}

// A rule cannot make an exception, so the folders above a secret are allowed entry by entry.
void Landlock::AllowSystem(const std::string& path) {
  std::error_code error;
  const std::string real = fs::canonical(path, error);
  if (error || std::ranges::any_of(
                   secrets_, [&](const std::string& secret) { return IsWithin(real, secret); }))
    return;
  if (std::ranges::none_of(secrets_,
                           [&](const std::string& secret) { return IsWithin(secret, real); }))
    return Add(real, kRead);
  Add(real, LANDLOCK_ACCESS_FS_READ_DIR);
  for (const std::string& name : ListFolder(real)) {
    if (!fs::is_symlink(fs::path(real) / name, error)) AllowSystem(fs::path(real) / name);
  }
}

void Landlock::Allow(const std::string& path, bool writing) {
  Add(path, writing ? all_rights_ : kRead);
}

void Landlock::Add(const std::string& path, uint64_t rights) {
  std::error_code ignored;
  const UniqueFd place(open(path.c_str(), O_PATH | O_CLOEXEC));
  const landlock_path_beneath_attr rule = {
      rights & (fs::is_directory(path, ignored) ? all_rights_ : all_rights_ & kForFiles),
      place.get()};
  if (place.valid()) syscall(SYS_landlock_add_rule, fd(), LANDLOCK_RULE_PATH_BENEATH, &rule, 0);
}

}  // namespace ddp
