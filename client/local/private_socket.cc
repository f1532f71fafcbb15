#include "client/local/private_socket.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>

#include "common/base/digest.h"
#include "common/os/files.h"

namespace ddp {
namespace {

constexpr size_t kLongestFolder = 80;  // A socket's path has at most 107 bytes.
constexpr int kSecondsToListen = 60;

bool MakePrivate(const std::string& folder) {
  mkdir(folder.c_str(), 0700);
  struct stat about = {};
  return lstat(folder.c_str(), &about) == 0 && S_ISDIR(about.st_mode) &&
         about.st_uid == geteuid() && (about.st_mode & 077) == 0;
}

bool IsAbandoned(const std::string& path) {
  struct stat about = {};
  if (lstat(path.c_str(), &about) != 0 || !S_ISSOCK(about.st_mode) ||
      time(nullptr) - about.st_mtime < kSecondsToListen)
    return false;
  const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return connect(probe.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 &&
         errno == ECONNREFUSED;
}

}  // namespace

absl::StatusOr<std::string> PrivateSocketPath() {
  const char* const bases[] = {std::getenv("XDG_RUNTIME_DIR"), std::getenv("TMPDIR"), "/tmp"};
  for (const char* base : bases) {
    if (base == nullptr || base[0] != '/') continue;
    const std::string folder = absl::StrCat(base, "/ddpctl-", geteuid());
    // gRPC reads the path as a URI.
    if (folder.size() > kLongestFolder || folder.find_first_of("%?# ") != std::string::npos ||
        !MakePrivate(folder))
      continue;
    for (const std::string& name : ListFolder(folder)) {
      if (const std::string path = absl::StrCat(folder, "/", name); IsAbandoned(path))
        unlink(path.c_str());
    }
    return absl::StrCat(folder, "/", absl::Hex(RandomBits()));
  }
  return BadInput("cannot make a private folder /tmp/ddpctl-", geteuid(),
                  ". Set XDG_RUNTIME_DIR to a folder of your own.");
}

}  // namespace ddp
