#include "worker/launcher/work_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <set>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/job/shipped_folder.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

// It keeps unpacking and removing apart.
absl::StatusOr<UniqueFd> LockAll(const fs::path& folder) {
  return LockFile(folder.parent_path() / ".lock", LOCK_EX);
}

std::string LockOf(const fs::path& folder) { return folder.string() + ".lock"; }

absl::Status WriteIfMissing(const fs::path& path, const v1::ShippedFolder::File& file) {
  std::error_code ignored;
  if (fs::exists(fs::symlink_status(path, ignored))) return absl::OkStatus();
  fs::create_directories(path.parent_path(), ignored);
  const fs::path draft = path.parent_path() / ".ddp-draft";
  unlink(draft.c_str());
  const UniqueFd fd(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                         file.executable() ? 0777 : 0666));
  if (!fd.valid()) return SystemError("cannot write " + path.string());
  DDP_RETURN_IF_ERROR(WriteAll(fd.get(), path.string(), file.content()));
  if (rename(draft.c_str(), path.c_str()) != 0) return SystemError("cannot write " + path.string());
  return absl::OkStatus();
}

// Returns whether the folder itself is gone. An empty folder that the command made may mean
// something, as an output's drafts do, so it goes only into `shipped` ones.
bool RemoveIfOnlyCaches(const fs::path& folder, const std::set<fs::path>& shipped) {
  std::error_code ignored;
  fs::remove_all(folder / "__pycache__", ignored);
  for (const std::string& name : ListFolder(folder)) {
    if (shipped.contains(folder / name) &&
        fs::is_directory(fs::symlink_status(folder / name, ignored)))
      RemoveIfOnlyCaches(folder / name, shipped);
  }
  return rmdir(folder.c_str()) == 0;
}

}  // namespace

absl::StatusOr<WorkFolder> WorkFolder::Unpack(const std::string& run_id,
                                              const v1::ShippedFolder& shipped) {
  DDP_RETURN_IF_ERROR(CheckShippedFolder(shipped));
  WorkFolder folder;
  folder.path_ = WorkFolderOf(run_id);
  DDP_ASSIGN_OR_RETURN(const UniqueFd alone, LockAll(folder.path_));
  DDP_ASSIGN_OR_RETURN(folder.in_use_, LockFile(LockOf(folder.path_), LOCK_SH));
  if (mkdir(folder.path_.c_str(), 0700) != 0 && errno != EEXIST)
    return SystemError("cannot create " + folder.path_.string());
  for (const auto& file : shipped.files()) {
    DDP_RETURN_IF_ERROR(WriteIfMissing(folder.path_ / file.path(), file));
    folder.digests_.emplace(file.path(), Digest().Add(file.content()).Hex());
  }
  return folder;
}

bool WorkFolder::IsAsShipped(const std::string& name) const {
  if (!digests_.contains(name)) return false;
  const absl::StatusOr<std::string> content = ReadFile(path_ / name, kLargestShippedFolder);
  return content.ok() && Digest().Add(*content).Hex() == digests_.at(name);
}

std::vector<std::string> WorkFolder::Written(size_t limit) const {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path_, error), end;
       entry != end && names.size() < limit; entry.increment(error)) {
    const std::string name = entry->path().lexically_relative(path_);
    if (entry->path().filename() == "__pycache__") entry.disable_recursion_pending();
    if (entry->is_regular_file(error) && IsUtf8(name) && !IsAsShipped(name)) names.push_back(name);
  }
  return names;
}

bool WorkFolder::Leave() {
  const absl::StatusOr<UniqueFd> alone = LockAll(path_);
  const UniqueFd in_use = std::move(in_use_);
  if (!alone.ok() || flock(in_use.get(), LOCK_EX | LOCK_NB) != 0) return false;
  unlink(LockOf(path_).c_str());
  std::set<fs::path> shipped;
  for (const auto& [name, digest] : digests_) {
    for (fs::path folder = name; !(folder = folder.parent_path()).empty();)
      shipped.insert(path_ / folder);
    if (IsAsShipped(name)) unlink((path_ / name).c_str());
  }
  return !RemoveIfOnlyCaches(path_, shipped);
}

}  // namespace ddp
