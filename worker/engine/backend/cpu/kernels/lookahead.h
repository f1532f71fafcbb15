#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

namespace ddp::engine::cpu {

// The memory that a loop's next turn will touch. The kernels that mostly compute ask for it a line
// at a time as they go, so the others find it in cache.
class Lookahead {
 public:
  static constexpr int64_t kLine = 64;

  // Stands still if there is nothing to fetch.
  struct Cursor {
    void Fetch() {
      __builtin_prefetch(at, 0, 2);
      at += step;
    }

    const std::byte* at = nullptr;
    int64_t step = 0;
  };

  static Lookahead& OfThisThread() {
    thread_local Lookahead own;
    return own;
  }

  void Clear() { next_ = count_ = 0; }
  void Add(const void* first, int64_t bytes) {
    if (count_ < parts_.size())
      parts_[count_++] = {static_cast<const std::byte*>(first), static_cast<size_t>(bytes)};
  }

  // For a caller that will fetch this many lines.
  Cursor Take(int64_t lines) {
    if (next_ == count_) return {reinterpret_cast<const std::byte*>(this), 0};
    std::span<const std::byte>& part = parts_[next_];
    const Cursor cursor = {part.data(), kLine};
    if (lines * kLine < std::ssize(part)) {
      part = part.subspan(lines * kLine);
    } else {
      ++next_;
    }
    return cursor;
  }

 private:
  std::array<std::span<const std::byte>, 8> parts_;
  size_t next_ = 0;
  size_t count_ = 0;
};

}  // namespace ddp::engine::cpu
