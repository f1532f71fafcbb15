#include "worker/engine/data/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/base/text.h"
#include "worker/engine/data/shards.h"

namespace ddp::engine {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Half {
  explicit operator float() const { return HalfToFloat(bits); }
  uint16_t bits;
};

template <typename Out, typename T>
Out Converted(T value) {
  if constexpr (std::is_integral_v<T> || std::is_same_v<Out, float>) {
    return static_cast<Out>(value);
  } else if constexpr (std::is_same_v<T, Half>) {
    return Converted<Out>(static_cast<float>(value));
  } else {
    return std::abs(value) < 0x1p63 ? static_cast<Out>(value) : 0;
  }
}

template <typename Out, typename T, bool kBigEndian>
void ReadRun(const std::byte* from, int64_t stride, int64_t count, Out* out) {
  for (int64_t i = 0; i < count; ++i, from += stride) {
    std::byte bytes[sizeof(T)];
    std::memcpy(bytes, from, sizeof bytes);
    if constexpr (kBigEndian) std::reverse(std::begin(bytes), std::end(bytes));
    out[i] = Converted<Out>(std::bit_cast<T>(bytes));
  }
}

template <typename Out>
using RunReader = void (*)(const std::byte*, int64_t, int64_t, Out*);

template <typename Out, typename... BySize>
RunReader<Out> ReaderAmong(const ElementType& type) {
  RunReader<Out> found = nullptr;
  ((found = sizeof(BySize) != type.size ? found
            : type.big_endian           ? ReadRun<Out, BySize, true>
                                        : ReadRun<Out, BySize, false>),
   ...);
  return found;
}

template <typename Out>
RunReader<Out> ReaderFor(const ElementType& type) {
  if (type.kind == 'f') return ReaderAmong<Out, Half, float, double>(type);
  if (type.kind == 'i') return ReaderAmong<Out, int8_t, int16_t, int32_t, int64_t>(type);
  if (type.kind == 'u' || type.kind == 'b')
    return ReaderAmong<Out, uint8_t, uint16_t, uint32_t, uint64_t>(type);
  return nullptr;
}

template <typename Out>
Out* ReadFrom(const Array& array, RunReader<Out> read, size_t axis, const std::byte* from,
              Out* out) {
  if (axis + 1 >= array.shape.size()) {
    const int64_t count = axis < array.shape.size() ? array.shape[axis] : 1;
    read(from, array.strides.back(), count, out);
    return out + count;
  }
  for (int64_t i = 0; i < array.shape[axis]; ++i)
    out = ReadFrom(array, read, axis + 1, from + i * array.strides[axis], out);
  return out;
}

template <typename Out>
void ReadRowOf(const Array& array, int64_t row, Out* out) {
  if (array.shards == nullptr) {
    ReadFrom(array, ReaderFor<Out>(array.type), 1, array.start + row * array.strides[0], out);
    return;
  }
  const auto end = std::ranges::upper_bound(array.shards->ends, row);
  const Array& shard = array.shards->arrays[end - array.shards->ends.begin()];
  ReadRowOf(shard, row - (*end - shard.rows()), out);
}

}  // namespace

float HalfToFloat(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  const float size = exponent == 31  ? (fraction == 0 ? INFINITY : NAN)
                     : exponent == 0 ? std::ldexp(fraction, -24)
                                     : std::ldexp(1024 + fraction, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

Array Array::Within(std::string name, const Pages& memory, int64_t offset, ElementType type,
                    Shape shape) {
  Require(ReaderFor<float>(type) != nullptr, name,
          " holds no plain numbers. Save it as floats or integers.");
  Require(!shape.empty() && Volume(shape) > 0, name, " holds no data: its shape is ",
          FormatShape(shape), ".");
  const int64_t declared = Volume({Volume(shape), type.size});
  const int64_t present = std::ssize(memory.bytes()) - offset;
  Require(declared <= present, name,
          " is truncated: it ends before the data that its header declares. ",
          "Download or copy it again.");
  Require(declared == present, name, " holds more data than its header declares. Write it again.");
  Array array = {std::move(name), memory, memory.as<std::byte>() + offset, type, shape, shape};
  for (int64_t axis = std::ssize(shape) - 1, stride = type.size; axis >= 0; stride *= shape[axis--])
    array.strides[axis] = stride;
  Require(array.row_size() <= kLargestSample && shape.size() <= 8, array.name, " has the shape ",
          FormatShape(shape), ". The limits are 8 axes and ", WithCommas(kLargestSample),
          " values a sample.");
  return array;
}

bool Array::IsPlain() const {
  if (shards != nullptr) return false;
  for (int64_t axis = std::ssize(shape) - 1, stride = type.size; axis >= 0;
       stride *= shape[axis--]) {
    if (strides[axis] != stride && shape[axis] > 1) return false;
  }
  return type == kByteType || (type == kFloatType && reinterpret_cast<uintptr_t>(start) % 4 == 0);
}

void Array::ReadRow(int64_t row, float* out) const { ReadRowOf(*this, row, out); }
void Array::ReadRow(int64_t row, int64_t* out) const { ReadRowOf(*this, row, out); }

void Array::MoveLastAxisForward() {
  for (Shape* sizes : {&shape, &strides})
    std::rotate(sizes->begin() + 1, sizes->end() - 1, sizes->end());
  if (shards == nullptr) return;
  const auto moved = std::make_shared<Shards>(*shards);
  for (Array& shard : moved->arrays) shard.MoveLastAxisForward();
  shards = moved;
}

}  // namespace ddp::engine
