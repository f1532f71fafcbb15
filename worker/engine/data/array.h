#pragma once

#include <string>

#include "common/base/require.h"
#include "common/base/shape.h"
#include "common/os/pages.h"

// The readers of this folder throw InputError. Dataset's functions turn that into a status.
namespace ddp::engine {

struct Shards;

struct ElementType {
  char kind = 'u';  // NumPy's: 'b'ool, 'u'nsigned, 'i'nteger or 'f'loat.
  int64_t size = 1;
  bool big_endian = false;

  bool operator==(const ElementType&) const = default;
};
inline constexpr ElementType kByteType = {'u', 1};
inline constexpr ElementType kFloatType = {'f', 4};

// Numbers in a mapped file, as they were stored. The first axis counts the samples.
struct Array {
  // Row-major, `offset` bytes into `memory`. Refuses a shape that does not end where that does.
  static Array Within(std::string name, const Pages& memory, int64_t offset, ElementType type,
                      Shape shape);

  int64_t rows() const { return shape[0]; }
  Shape row_shape() const { return {shape.begin() + 1, shape.end()}; }
  int64_t row_size() const { return Volume(row_shape()); }
  // Whether it is row-major bytes or floats, which a device can read as they are.
  bool IsPlain() const;
  // In row-major order.
  void ReadRow(int64_t row, float* out) const;
  void ReadRow(int64_t row, int64_t* out) const;
  // Puts the last axis right after the samples'.
  void MoveLastAxisForward();

  std::string name;
  Pages memory;
  const std::byte* start = nullptr;
  ElementType type;
  Shape shape;
  Shape strides;                         // In bytes.
  std::shared_ptr<const Shards> shards;  // If set, they have the rows.
};

inline constexpr int64_t kMaxSamples = std::numeric_limits<int32_t>::max();
inline constexpr int64_t kLargestSample = int64_t{1} << 28;  // In values.

float HalfToFloat(uint16_t bits);

}  // namespace ddp::engine
