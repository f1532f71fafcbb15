#include "worker/engine/data/array.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/base/text.h"

namespace ddp::engine {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Half {
  explicit operator float() const { return HalfToFloat(bits); }
  uint16_t bits;
};

template <typename T, bool kBigEndian>
void ReadRun(const std::byte* from, int64_t stride, int64_t count, float* out) {
  for (int64_t i = 0; i < count; ++i, from += stride) {
    std::byte bytes[sizeof(T)];
    std::memcpy(bytes, from, sizeof bytes);
    if constexpr (kBigEndian) std::reverse(std::begin(bytes), std::end(bytes));
    out[i] = static_cast<float>(std::bit_cast<T>(bytes));
  }
}

using RunReader = void (*)(const std::byte*, int64_t, int64_t, float*);

template <typename... BySize>
RunReader ReaderAmong(const ElementType& type) {
  RunReader found = nullptr;
  ((found = sizeof(BySize) != type.size ? found
            : type.big_endian           ? ReadRun<BySize, true>
                                        : ReadRun<BySize, false>),
   ...);
  return found;
}

RunReader ReaderFor(const ElementType& type) {
  if (type.kind == 'f') return ReaderAmong<Half, float, double>(type);
  if (type.kind == 'i') return ReaderAmong<int8_t, int16_t, int32_t, int64_t>(type);
  if (type.kind == 'u' || type.kind == 'b')
    return ReaderAmong<uint8_t, uint16_t, uint32_t, uint64_t>(type);
  return nullptr;
}

float* ReadFrom(const Array& array, RunReader read, size_t axis, const std::byte* from,
                float* out) {
  if (axis + 1 >= array.shape.size()) {
    const int64_t count = axis < array.shape.size() ? array.shape[axis] : 1;
    read(from, array.strides.back(), count, out);
    return out + count;
  }
  for (int64_t i = 0; i < array.shape[axis]; ++i)
    out = ReadFrom(array, read, axis + 1, from + i * array.strides[axis], out);
  return out;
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
  Require(ReaderFor(type) != nullptr, name,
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
  for (int64_t axis = std::ssize(shape) - 1, stride = type.size; axis >= 0;
       stride *= shape[axis--]) {
    if (strides[axis] != stride && shape[axis] > 1) return false;
  }
  return type == kByteType || (type == kFloatType && reinterpret_cast<uintptr_t>(start) % 4 == 0);
}

void Array::ReadRow(int64_t row, float* out) const {
  ReadFrom(*this, ReaderFor(type), 1, start + row * strides[0], out);
}

}  // namespace ddp::engine
