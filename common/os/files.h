#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/status.h"

namespace ddp {

// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(other.Release()) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release() { return std::exchange(fd_, -1); }

 private:
  int fd_ = -1;
};

// "what: " and the text of errno.
absl::Status SystemError(absl::string_view what);

struct OpenFile {
  UniqueFd fd;
  int64_t size = 0;
};

// Refuses folders, pipes and devices, where a read could block for ever.
absl::StatusOr<OpenFile> OpenRegularFile(const std::string& path);

// Reads to the end, and refuses more than `limit` bytes. `name` is for messages.
absl::StatusOr<std::string> ReadAll(int fd, absl::string_view name, int64_t limit);

absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t limit);

// The trimmed text of a file in /proc or /sys, or "" if there is none.
std::string ReadSystemFile(const std::string& path);

absl::Status WriteAll(int fd, absl::string_view name, absl::string_view content);

// An error if any of std::cout was lost, as on a full disk. A reader that has seen enough and left,
// as `head` does, is none.
absl::Status FlushOutput();

// After a crash, `path` holds either what it held before or all of the `pieces`.
// It is first written to `draft`, on the same file system.
absl::Status WriteFileAtomically(const std::string& path, const std::string& draft,
                                 std::span<const absl::string_view> pieces);

// Whether it cannot lead out of a folder.
bool IsPlainRelativePath(absl::string_view path);

// Whether `path` is `folder` or lies in it, by their spelling alone.
bool IsWithin(const std::string& path, const std::string& folder);

// A folder that is removed, with all that it holds, when this is destroyed.
class ScratchFolder {
 public:
  // Its name is `prefix` and some random letters. Only this user can enter it.
  static absl::StatusOr<ScratchFolder> Create(const std::string& prefix);

  const std::string& path() const { return *path_; }

 private:
  std::shared_ptr<const std::string> path_;
};

// The names in a folder. None if it cannot be read.
std::vector<std::string> ListFolder(const std::string& path);

// The paths that fit a shell-style pattern, sorted. A part that exists as it is written stands for
// itself. If none fits, the result is the pattern.
std::vector<std::string> Glob(const std::string& pattern);

// Where ddpctl keeps what it must remember: in XDG_STATE_HOME, or else ~/.local/state.
std::string StateFolder();
// Likewise XDG_CONFIG_HOME, or else ~/.config.
std::string ConfigFolder();

// DDP_CACHE or, likewise, in XDG_CACHE_HOME or ~/.cache.
std::string CacheFolder();

// Of all regular files in it, at any depth.
int64_t BytesIn(const std::string& folder);

// Creates the file if need be, and takes flock's lock `how`. Unlike a folder's, a file's lock holds
// between the hosts of an NFS mount. With LOCK_NB, the result is invalid if another has it.
absl::StatusOr<UniqueFd> LockFile(const std::string& path, int how);

// The path of `name`, relative to the folder of the running program.
std::string BesideProgram(absl::string_view name);

}  // namespace ddp
