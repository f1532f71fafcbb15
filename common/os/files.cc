#include "common/os/files.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <iostream>
#include <system_error>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"

namespace ddp {
namespace {

absl::Status TooLarge(absl::string_view name, int64_t limit) {
  return BadInput(name, " is larger than the limit of ", FormatBytes(limit),
                  ". Check that it is the right file.");
}

absl::Status WriteAndSync(const std::string& path, const std::string& name,
                          std::span<const absl::string_view> pieces) {
  const UniqueFd file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return SystemError(absl::StrCat("cannot write ", name));
  for (const absl::string_view piece : pieces)
    DDP_RETURN_IF_ERROR(WriteAll(file.get(), name, piece));
  if (fsync(file.get()) != 0) return SystemError(absl::StrCat("cannot write ", name));
  return absl::OkStatus();
}

std::string UserFolder(const char* variable, const char* in_home) {
  const char* base = std::getenv(variable);
  const char* home = std::getenv("HOME");
  if (base != nullptr && *base != '\0') return absl::StrCat(base, "/ddpctl");
  return home != nullptr ? absl::StrCat(home, "/", in_home, "/ddpctl") : "./ddpctl";
}

}  // namespace

UniqueFd::~UniqueFd() {
  if (valid()) close(fd_);
}

absl::Status SystemError(absl::string_view what) {
  const int code = errno;
  return absl::FailedPreconditionError(
      absl::StrCat(what, ": ", std::generic_category().message(code)));
}

absl::StatusOr<OpenFile> OpenRegularFile(const std::string& path) {
  UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!fd.valid() && errno == ENOENT) return BadInput(path, " does not exist. Check the path.");
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) return SystemError("cannot read " + path);
  if (!S_ISREG(info.st_mode)) {
    return BadInput(path, S_ISDIR(info.st_mode) ? " is a folder" : " is not a regular file",
                    ". Give the path of a file.");
  }
  return OpenFile{std::move(fd), info.st_size};
}

absl::StatusOr<std::string> ReadAll(int fd, absl::string_view name, int64_t limit) {
  std::string content;
  char block[1 << 16];
  while (true) {
    const ssize_t count = read(fd, block, sizeof block);
    if (count == 0) return content;
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError(absl::StrCat("cannot read ", name));
    if (static_cast<int64_t>(content.size()) + count > limit) return TooLarge(name, limit);
    content.append(block, count);
  }
}

absl::StatusOr<std::string> ReadFile(const std::string& path, int64_t limit) {
  DDP_ASSIGN_OR_RETURN(const OpenFile file, OpenRegularFile(path));
  if (file.size > limit) return TooLarge(path, limit);
  return ReadAll(file.fd.get(), path, limit);
}

std::string ReadSystemFile(const std::string& path) {
  std::string text = ReadFile(path, 16 << 20).value_or("");
  absl::StripAsciiWhitespace(&text);
  return text;
}

absl::Status WriteAll(int fd, absl::string_view name, absl::string_view content) {
  while (!content.empty()) {
    const ssize_t count = write(fd, content.data(), content.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return SystemError(absl::StrCat("cannot write ", name));
    content.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status FlushOutput() {
  if (std::cout.flush()) return absl::OkStatus();
  // The write that failed may be long past, and its errno with it.
  pollfd output = {.fd = STDOUT_FILENO};
  if (poll(&output, 1, 0) == 1 && (output.revents & (POLLERR | POLLHUP)) != 0)
    return absl::OkStatus();
  return absl::DataLossError("cannot write to standard output. Check that its disk has room.");
}

absl::Status WriteFileAtomically(const std::string& path, const std::string& draft,
                                 std::span<const absl::string_view> pieces) {
  absl::Status status = WriteAndSync(draft, path, pieces);
  if (status.ok() && rename(draft.c_str(), path.c_str()) != 0) {
    status = SystemError("cannot write " + path);
  }
  if (!status.ok()) unlink(draft.c_str());
  // The new name is safe from a power cut only once its folder is.
  const UniqueFd folder(
      open(std::filesystem::path(path).parent_path().c_str(), O_RDONLY | O_CLOEXEC));
  if (status.ok()) fsync(folder.get());
  return status;
}

bool IsPlainRelativePath(absl::string_view path) {
  const std::vector<absl::string_view> parts = absl::StrSplit(path, '/');
  return std::none_of(parts.begin(), parts.end(), [](absl::string_view part) {
    return part.empty() || part == "." || part == ".." || absl::StrContains(part, '\0');
  });
}

bool IsWithin(const std::string& path, const std::string& folder) {
  return (path + "/").starts_with(folder.ends_with('/') ? folder : folder + "/");
}

absl::StatusOr<ScratchFolder> ScratchFolder::Create(const std::string& prefix) {
  const std::filesystem::path parent = std::filesystem::path(prefix).parent_path();
  std::error_code error;
  std::filesystem::create_directories(parent, error);
  std::string path = prefix + "XXXXXX";
  errno = error.value();
  if (error || mkdtemp(path.data()) == nullptr)
    return SystemError("cannot write to " + parent.string());
  ScratchFolder folder;
  folder.path_.reset(new std::string(path), [](const std::string* doomed) {
    std::error_code ignored;
    std::filesystem::remove_all(*doomed, ignored);
    delete doomed;
  });
  return folder;
}

std::vector<std::string> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  return names;
}

std::vector<std::string> Glob(const std::string& pattern) {
  std::error_code ignored;
  std::vector<std::string> found = {""};
  for (const std::filesystem::path& part : std::filesystem::path(pattern)) {
    for (const std::filesystem::path folder : std::exchange(found, {})) {
      if (std::filesystem::exists(folder / part, ignored)) {
        found.push_back(folder / part);
        continue;
      }
      for (const std::string& name : ListFolder(folder / ".")) {
        if (fnmatch(part.c_str(), name.c_str(), FNM_PERIOD) == 0) found.push_back(folder / name);
      }
    }
  }
  std::ranges::sort(found);
  return found.empty() ? std::vector{pattern} : found;
}

std::string StateFolder() { return UserFolder("XDG_STATE_HOME", ".local/state"); }
std::string ConfigFolder() { return UserFolder("XDG_CONFIG_HOME", ".config"); }

std::string CacheFolder() {
  const char* given = std::getenv("DDP_CACHE");
  return given != nullptr && *given != '\0' ? given : UserFolder("XDG_CACHE_HOME", ".cache");
}

int64_t BytesIn(const std::string& folder) {
  int64_t bytes = 0;
  std::error_code error;
  for (std::filesystem::recursive_directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    if (struct stat facts = {}; lstat(entry->path().c_str(), &facts) == 0 && S_ISREG(facts.st_mode))
      bytes += facts.st_size;
  }
  return bytes;
}

absl::StatusOr<UniqueFd> LockFile(const std::string& path, int how) {
  std::error_code ignored;
  std::filesystem::create_directories(std::filesystem::path(path).parent_path(), ignored);
  UniqueFd file(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (file.valid() && flock(file.get(), how) == 0) return file;
  if (file.valid() && errno == EWOULDBLOCK) return UniqueFd();
  return SystemError("cannot lock " + path);
}

std::string BesideProgram(absl::string_view name) {
  std::error_code ignored;
  const std::filesystem::path self = std::filesystem::read_symlink("/proc/self/exe", ignored);
  return (self.parent_path() / std::string(name)).lexically_normal();
}

}  // namespace ddp
