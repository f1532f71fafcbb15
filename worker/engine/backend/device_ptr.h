#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

namespace ddp::engine {

// A place in a device's memory, in bytes from its start, and the type of what is there. Commands
// hold no real pointers, so their need for memory is known before any is taken.
template <typename T>
struct DevicePtr {
  static constexpr int64_t kSize = sizeof(T);

  template <typename Other>
  constexpr DevicePtr<Other> As() const {
    return {bytes};
  }
  constexpr DevicePtr<std::byte> address() const { return {bytes}; }
  T* In(void* memory) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(memory) + bytes);
  }

  // As with a pointer, these count values.
  constexpr DevicePtr operator+(int64_t count) const { return {bytes + count * kSize}; }
  constexpr int64_t operator-(DevicePtr other) const { return (bytes - other.bytes) / kSize; }
  auto operator<=>(const DevicePtr&) const = default;  // NOLINT(modernize-use-nullptr): no pointer.

  int64_t bytes = 0;
};

using Address = DevicePtr<std::byte>;
using FloatPtr = DevicePtr<float>;

}  // namespace ddp::engine
