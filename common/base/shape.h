#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace ddp {

using Shape = std::vector<int64_t>;

// The number of elements. It saturates, so that a limit check on it catches overflow too.
inline int64_t Volume(const Shape& shape) {
  int64_t volume = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(volume, size, &volume)) {
      return std::numeric_limits<int64_t>::max();
    }
  }
  return volume;
}

inline Shape WithoutOnes(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// "[1, 28, 28]". A negative size is one that is not fixed.
inline std::string FormatShape(const Shape& shape) {
  const auto format = [](std::string* out, int64_t size) {
    absl::StrAppend(out, size < 0 ? "?" : absl::StrCat(size));
  };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", format), "]");
}

}  // namespace ddp
