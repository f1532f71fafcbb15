// Beside each entry lies NAME.state. Its users hold a shared lock on that, its time is that of the
// last use, and its lines say how far the entry has come: "boot ID", "bytes N", "whole", "durable".

#include "common/os/cache.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <map>
#include <thread>

#include <absl/strings/match.h>

#include "common/base/text.h"

namespace ddp {
namespace {

namespace fs = std::filesystem;

constexpr char kState[] = ".state";

std::string BootLine() {
  return absl::StrCat("boot ", ReadSystemFile("/proc/sys/kernel/random/boot_id"), "\n");
}

int64_t BytesOfEntry(const std::string& entry) {
  const std::string state = ReadSystemFile(entry + kState);
  const size_t line = state.rfind("bytes ");
  return (line == std::string::npos ? 0 : std::atoll(&state[line + 6])) +
         BytesIn(entry + "/" + Cache::kDerived);
}

// Waiting for the disk would double the time of a download. Until then, only this boot trusts it.
void MakeDurableLater(const std::string& state_file) {
  std::thread([file = UniqueFd(open(state_file.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC))] {
    if (syncfs(file.get()) == 0) WriteAll(file.get(), "", "durable\n").IgnoreError();
  }).detach();
}

}  // namespace

absl::StatusOr<Cache::Lease> Cache::Use(const std::string& name, int64_t bytes, const Fill& fill,
                                        const std::stop_token& stop) const {
  Lease lease = {absl::StrCat(folder_, "/", name)};
  {
    DDP_ASSIGN_OR_RETURN(const UniqueFd all, LockFile(folder_ + "/.lock", LOCK_EX));
    chmod(folder_.c_str(), 0700);
    DDP_ASSIGN_OR_RETURN(lease.lock, LockFile(lease.path + kState, LOCK_SH));
    futimens(lease.lock.get(), nullptr);
  }
  UniqueFd filling;
  while (true) {
    DDP_ASSIGN_OR_RETURN(filling, LockFile(lease.path + ".fill", LOCK_EX | LOCK_NB));
    if (filling.valid()) break;
    if (stop.stop_requested()) return absl::CancelledError();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  const int file = lease.lock.get();
  const std::string state = ReadSystemFile(lease.path + kState) + "\n";
  const bool is_durable = absl::StrContains(state, "durable");
  const bool is_trusted = is_durable || state.starts_with(BootLine());
  std::error_code ignored;
  if (!is_trusted || !absl::StrContains(state, "whole") || !fs::exists(lease.path, ignored)) {
    if (!is_trusted) fs::remove_all(lease.path, ignored);
    if (ftruncate(file, 0) != 0) return SystemError("cannot write to " + folder_);
    DDP_RETURN_IF_ERROR(WriteAll(file, folder_, BootLine()));
    DDP_RETURN_IF_ERROR(Reserve(name, file, bytes));
    fs::create_directories(lease.path, ignored);
    absl::Status filled = fill(lease.path);
    if (bytes == 0 && filled.ok()) filled = Reserve(name, file, BytesIn(lease.path));
    if (bytes == 0 && !filled.ok())
      fs::remove_all(lease.path, ignored);  // Its size is not counted.
    DDP_RETURN_IF_ERROR(filled);
    DDP_RETURN_IF_ERROR(WriteAll(file, folder_, "whole\n"));
  } else if (is_durable) {
    return lease;
  }
  MakeDurableLater(lease.path + kState);
  return lease;
}

absl::Status Cache::Reserve(const std::string& name, int state, int64_t bytes) const {
  DDP_ASSIGN_OR_RETURN(const UniqueFd all, LockFile(folder_ + "/.lock", LOCK_EX));
  struct Unused {
    std::string entry;
    int64_t bytes;
  };
  std::multimap<fs::file_time_type, Unused> unused;
  int64_t total = bytes;
  int64_t needed = bytes;
  std::error_code ignored;
  for (const std::string& file : ListFolder(folder_)) {
    if (!file.ends_with(kState) || file == name + kState) continue;
    const std::string entry = (fs::path(folder_) / file).replace_extension();
    const int64_t size = BytesOfEntry(entry);
    total += size;
    // Nobody can begin to use it while `all` is held.
    DDP_ASSIGN_OR_RETURN(const UniqueFd alone, LockFile(entry + kState, LOCK_EX | LOCK_NB));
    alone.valid()
        ? void(unused.emplace(fs::last_write_time(entry + kState, ignored), Unused{entry, size}))
        : void(needed += size);
  }
  if (needed > max_bytes_) {
    return BadInput(
        "its ", FormatBytes(bytes), " do not fit into the cache ", folder_, ", which may hold ",
        FormatBytes(max_bytes_),
        needed > bytes ? " and has " + FormatBytes(needed - bytes) + " in use" : "",
        ". Raise the worker's --cache-bytes, and give it a larger disk with --cache if need be.");
  }
  for (auto oldest = unused.begin(); total > max_bytes_; total -= (oldest++)->second.bytes) {
    if (truncate((oldest->second.entry + kState).c_str(), 0) != 0)
      return SystemError("cannot write to " + folder_);
    for (const char* suffix : {"", ".fill", kState})
      fs::remove_all(oldest->second.entry + suffix, ignored);
  }
  return WriteAll(state, folder_, absl::StrCat("bytes ", bytes, "\n"));
}

}  // namespace ddp
