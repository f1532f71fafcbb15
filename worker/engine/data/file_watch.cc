#include "worker/engine/data/file_watch.h"

#include <sys/stat.h>

#include <list>
#include <mutex>

namespace ddp::engine {
namespace {

struct Watched {
  std::string path;
  struct stat facts = {};
  std::weak_ptr<void> in_use;
};

std::mutex watching;
std::list<Watched> watched_files;

}  // namespace

absl::StatusOr<Pages> MapWatchedFile(const std::string& path) {
  Watched file = {path};
  stat(path.c_str(), &file.facts);
  DDP_ASSIGN_OR_RETURN(Pages pages, Pages::MapFile(path));
  file.in_use = pages.Observer();
  const std::lock_guard lock(watching);
  watched_files.push_back(std::move(file));
  return pages;
}

std::string FindOverwrittenFile() {
  const std::lock_guard lock(watching);
  watched_files.remove_if([](const Watched& file) { return file.in_use.expired(); });
  for (const auto& [path, then, in_use] : watched_files) {
    struct stat now = {};
    if (stat(path.c_str(), &now) != 0 || now.st_ino != then.st_ino || now.st_dev != then.st_dev)
      continue;
    // Unlike the time of the last write, this one cannot be set back.
    if (now.st_size != then.st_size || now.st_ctim.tv_sec != then.st_ctim.tv_sec ||
        now.st_ctim.tv_nsec != then.st_ctim.tv_nsec)
      return path;
  }
  return "";
}

}  // namespace ddp::engine
