#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "common/base/status.h"

namespace ddp {

// A mapping of whole pages. Pages take memory only once they are touched.
class Pages {
 public:
  Pages() = default;

  // Zeroed and private, in huge pages where the system allows.
  static absl::StatusOr<Pages> Allocate(int64_t bytes);

  // Shared with every process that maps `fd`.
  static absl::StatusOr<Pages> MapShared(int fd, int64_t bytes);

  // The whole of a regular file, to read. The system may drop its pages and read them again.
  static absl::StatusOr<Pages> MapFile(const std::string& path);

  static absl::StatusOr<Pages> MapOpenFile(int fd, int64_t bytes);

  // Keeps the whole mapping alive.
  Pages Part(size_t offset, size_t size) const;

  // Of allocated memory: gives the whole pages from `offset` on back, which then read as zeros.
  void ZeroFrom(int64_t offset) const;

  // It expires with the mapping.
  std::weak_ptr<void> Observer() const { return memory_; }

  template <typename T>
  T* as() const {
    return static_cast<T*>(memory_.get());
  }
  std::span<std::byte> bytes() const { return {as<std::byte>(), size_}; }
  absl::string_view text() const { return {as<char>(), size_}; }

 private:
  static absl::StatusOr<Pages> Map(int fd, int protection, int flags, int64_t bytes);

  std::shared_ptr<void> memory_;
  size_t size_ = 0;
};

// The machine's memory, or the cgroup's limit if that is lower.
int64_t MemoryLimitBytes();

// How many processes the kernel has killed for want of memory, in this cgroup if it says.
int64_t OutOfMemoryKills();

// This process's resident memory: now, and at its most so far.
int64_t ResidentBytes();
int64_t PeakResidentBytes();

}  // namespace ddp
