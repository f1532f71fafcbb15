#include "common/os/pages.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <sstream>

#include <absl/strings/numbers.h>

#include "common/base/range.h"
#include "common/base/text.h"
#include "common/os/cgroup.h"
#include "common/os/files.h"

namespace ddp {

absl::StatusOr<Pages> Pages::Map(int fd, int protection, int flags, int64_t bytes) {
  Pages pages;
  if (bytes == 0) return pages;
  void* memory = mmap(nullptr, bytes, protection, flags, fd, 0);
  if (memory == MAP_FAILED) return SystemError("cannot allocate " + FormatBytes(bytes));
  pages.memory_.reset(memory, [bytes](void* start) { munmap(start, bytes); });
  pages.size_ = bytes;
  return pages;
}

absl::StatusOr<Pages> Pages::Allocate(int64_t bytes) {
  DDP_ASSIGN_OR_RETURN(Pages pages,
                       Map(-1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, bytes));
  madvise(pages.memory_.get(), bytes, MADV_HUGEPAGE);
  return pages;
}

absl::StatusOr<Pages> Pages::MapShared(int fd, int64_t bytes) {
  return Map(fd, PROT_READ | PROT_WRITE, MAP_SHARED, bytes);
}

absl::StatusOr<Pages> Pages::MapFile(const std::string& path) {
  DDP_ASSIGN_OR_RETURN(const OpenFile file, OpenRegularFile(path));
  return Within(path, MapOpenFile(file.fd.get(), file.size));
}

absl::StatusOr<Pages> Pages::MapOpenFile(int fd, int64_t bytes) {
  return Map(fd, PROT_READ, MAP_SHARED, bytes);
}

Pages Pages::Part(size_t offset, size_t size) const {
  Pages part;
  part.memory_ = {memory_, as<std::byte>() + offset};
  part.size_ = size;
  return part;
}

void Pages::ZeroFrom(int64_t offset) const {
  const size_t first = RoundUp(offset, sysconf(_SC_PAGESIZE));
  if (first < size_) madvise(as<std::byte>() + first, size_ - first, MADV_DONTNEED);
}

int64_t ResidentBytes() {
  int64_t pages = 0;
  std::istringstream(ReadSystemFile("/proc/self/statm")) >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

int64_t PeakResidentBytes() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024;
}

int64_t OutOfMemoryKills() {
  std::vector<std::string> files;
  for (const std::string& folder : CgroupFolders("memory"))
    files.insert(files.end(), {folder + "/memory.events", folder + "/memory.oom_control"});
  files.emplace_back("/proc/vmstat");
  for (const std::string& file : files) {
    std::istringstream counts(ReadSystemFile(file));
    std::string name;
    for (int64_t count = 0; counts >> name >> count;) {
      if (name == "oom_kill") return count;
    }
  }
  return 0;
}

int64_t MemoryLimitBytes() {
  int64_t limit = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  for (const std::string& folder : CgroupFolders("memory")) {
    for (const char* file : {"/memory.max", "/memory.limit_in_bytes"}) {
      if (int64_t bytes = 0; absl::SimpleAtoi(ReadSystemFile(folder + file), &bytes)) {
        limit = std::min(limit, bytes);
      }
    }
  }
  return limit;
}

}  // namespace ddp
