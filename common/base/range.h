#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace ddp {

// The integers [first, end).
struct Range {
  int64_t first = 0;
  int64_t end = 0;

  int64_t size() const { return end - first; }
  bool empty() const { return end == first; }
  bool contains(int64_t value) const { return first <= value && value < end; }
  bool operator==(const Range&) const = default;
};

constexpr int64_t DivideUp(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return DivideUp(value, multiple) * multiple;
}

// Part `index` of `whole` cut into `parts` contiguous parts. Earlier parts take the remainder.
inline Range EvenShare(Range whole, int64_t parts, int64_t index) {
  const int64_t base = whole.size() / parts;
  const int64_t extra = whole.size() % parts;
  const int64_t first = whole.first + index * base + std::min(index, extra);
  return {first, first + base + (index < extra ? 1 : 0)};
}

// Piece `index` of `whole` cut into pieces of `size`. The last may be short.
inline Range Piece(Range whole, int64_t size, int64_t index) {
  const int64_t first = whole.first + index * size;
  return {first, std::min(first + size, whole.end)};
}

// In order, with neighbours joined and empty ones left out.
std::vector<Range> Merged(std::vector<Range> ranges);
// These two take merged ranges.
std::vector<Range> Common(const std::vector<Range>& a, const std::vector<Range>& b);
std::vector<Range> Without(const std::vector<Range>& a, const std::vector<Range>& b);

}  // namespace ddp
