#pragma once

#include <optional>
#include <vector>

#include "common/base/shape.h"

namespace ddp::engine {

// Where a tensor's elements lie in a run of floats. Transposing, slicing, broadcasting and most
// reshaping change only this.
struct Strided {
  static Strided Contiguous(const Shape& shape);
  // Without gaps, with the axes nested as `order` lists them, outermost first.
  static Strided InOrder(const Shape& shape, const Shape& order);

  int64_t rank() const { return std::ssize(shape); }
  int64_t size() const { return Volume(shape); }
  bool Repeats(int64_t axis) const { return strides[axis] == 0 && shape[axis] > 1; }
  bool Repeats() const;
  // Whether it walks over exactly [0, floats), in order.
  bool IsAllOf(int64_t floats) const;
  // Whether the last two axes form matrices whose rows have no gaps and do not overlap.
  bool HasRows() const;
  // The axes from the outermost in memory to the innermost.
  Shape MemoryOrder() const;

  Strided Permuted(const Shape& order) const;
  // By NumPy's rules, which `to` must meet.
  Strided Broadcast(const Shape& to) const;
  // Empty if the elements would have to move.
  std::optional<Strided> Reshaped(const Shape& to) const;
  // This is a view of a copy, which holds what `source` shows. Gives the same elements where they
  // were copied from, if strides can.
  std::optional<Strided> Through(const Strided& source) const;
  // Every element's place, in row-major order.
  std::vector<int64_t> Offsets() const;

  bool operator==(const Strided&) const = default;

  Shape shape;
  Shape strides;
  int64_t offset = 0;
};

// 0, 1, ... count - 1.
Shape Sequence(int64_t count);

inline Shape With(Shape shape, int64_t axis, int64_t size) {
  shape[axis] = size;
  return shape;
}

inline Shape Appended(Shape shape, int64_t size) {
  shape.push_back(size);
  return shape;
}

// Gives views of one shape the fewest axes, at least one, that keep their order of elements.
std::vector<Strided> Coalesced(const std::vector<Strided>& views);

}  // namespace ddp::engine
