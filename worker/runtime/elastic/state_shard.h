#pragma once

#include <functional>
#include <memory>

#include "worker/runtime/comm/process_group.h"

// A trainer's tensors count as one long array of bytes, of which a rank may have only some ranges.

namespace ddp::runtime {

// Some ranges of that array, in host memory.
class StateShard {
 public:
  StateShard() = default;
  // Zeros, in merged ranges.
  explicit StateShard(std::vector<Range> ranges);
  // From the array's start.
  template <typename T>
  explicit StateShard(std::vector<T> values) {
    const auto owner = std::make_shared<std::vector<T>>(std::move(values));
    bytes_ = std::as_writable_bytes(std::span(*owner));
    ranges_ = {{0, std::ssize(bytes_)}};
    owner_ = owner;
  }

  bool empty() const { return bytes_.empty(); }
  const std::vector<Range>& ranges() const { return ranges_; }
  // `range` lies within one of its own.
  std::span<std::byte> At(Range range) const;

 private:
  std::vector<Range> ranges_;
  std::span<std::byte> bytes_;
  std::shared_ptr<void> owner_;
};

// By rank, merged ranges.
using ShardMap = std::vector<std::vector<Range>>;
using ShardReader = std::function<absl::Status(Range, std::span<std::byte>)>;

// Brings each rank what it `needs`, from those that have it. All ranks call it with the same maps.
// `read` copies what this rank has, and `destination` says where to put what it needs.
absl::Status Redistribute(ProcessGroup& group, const ShardMap& has, const ShardMap& needs,
                          const ShardReader& read,
                          const std::function<std::span<std::byte>(Range)>& destination);

}  // namespace ddp::runtime
