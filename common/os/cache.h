#pragma once

#include <functional>
#include <stop_token>

#include "common/os/files.h"

namespace ddp {

inline constexpr int64_t kUsualCacheBytes = 100'000'000'000;

// Folders that a host's processes make once and then share. When it is full, those that have gone
// unused for longest make room.
class Cache {
 public:
  // An entry's users may add to this folder in it, which then counts too.
  static constexpr char kDerived[] = "derived";

  // Keeps its entry in the cache while it lives.
  struct Lease {
    std::string path;
    UniqueFd lock;
  };
  // It may find what an interrupted call has left in the folder.
  using Fill = std::function<absl::Status(const std::string& folder)>;

  Cache(std::string folder, int64_t max_bytes)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  const std::string& folder() const { return folder_; }

  // Calls `fill` unless the entry is whole, or waits for the process that does. `bytes` is 0 if the
  // size will be known only then.
  absl::StatusOr<Lease> Use(const std::string& name, int64_t bytes, const Fill& fill,
                            const std::stop_token& stop) const;

 private:
  absl::Status Reserve(const std::string& name, int state, int64_t bytes) const;

  std::string folder_;
  int64_t max_bytes_;
};

}  // namespace ddp
