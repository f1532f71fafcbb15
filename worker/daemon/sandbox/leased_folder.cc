#include "worker/daemon/sandbox/leased_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <filesystem>

namespace ddp {
namespace {

constexpr char kLease[] = ".lease";

void RemoveWithLease(const std::string& folder) {
  std::error_code ignored;
  std::filesystem::remove_all(folder, ignored);
  unlink((folder + kLease).c_str());
}

}  // namespace

// The lease gets its name only once it is locked.
absl::StatusOr<LeasedFolder> LeasedFolder::Create(const std::string& parent) {
  LeasedFolder leased;
  DDP_ASSIGN_OR_RETURN(leased.folder_, ScratchFolder::Create(parent + "/"));
  const std::string draft = leased.path() + "/" + kLease;
  leased.lease_ = UniqueFd(open(draft.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!leased.lease_.valid()) return SystemError("cannot write " + draft);
  const bool locked = flock(leased.lease_.get(), LOCK_EX) == 0;
  locked ? rename(draft.c_str(), (leased.path() + kLease).c_str()) : unlink(draft.c_str());
  return leased;
}

void LeasedFolder::RemoveAbandoned(const std::string& parent) {
  for (const std::string& name : ListFolder(parent)) {
    if (!name.ends_with(kLease)) continue;
    std::filesystem::path path = std::filesystem::path(parent) / name;
    const UniqueFd lease(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (flock(lease.get(), LOCK_EX | LOCK_NB) == 0) RemoveWithLease(path.replace_extension());
  }
}

void LeasedFolder::Remove() const { RemoveWithLease(path()); }

}  // namespace ddp
