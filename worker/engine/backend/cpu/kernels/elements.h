#pragma once

#include <cstdint>
#include <span>

namespace ddp::engine::cpu {

// The upper half of a float's bits.
using Bfloat16 = uint16_t;

// Numbers in memory, as float32 or, if `narrow`, as bfloat16. A kernel that takes plain floats is
// only ever given those.
struct Elements {
  Elements() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Elements(const float* floats) : data(const_cast<float*>(floats)) {}
  Elements(void* memory, bool is_narrow) : data(memory), narrow(is_narrow) {}

  // NOLINTNEXTLINE(google-explicit-constructor)
  operator float*() const { return static_cast<float*>(data); }
  Bfloat16* halves() const { return static_cast<Bfloat16*>(data); }

  Elements operator+(int64_t count) const {
    return {static_cast<char*>(data) + count * (narrow ? 2 : 4), narrow};
  }

  void* data = nullptr;
  bool narrow = false;
};

// How far from a micro-batch's own sums those of its left siblings in the tree lie, the nearest
// relative first. Its sums are added to each in turn, and the total replaces the last.
using Siblings = std::span<const int64_t>;

}  // namespace ddp::engine::cpu
