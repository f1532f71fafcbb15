#pragma once

#include "worker/engine/graph/function.h"

// Exact arithmetic on single integers. The import and both back ends share it.
namespace ddp::engine {

// Of two types that meet, the later one wins.
enum class Element : int32_t {
  kBool,
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,  // Held as the int64 with the same bits.
  kInt64,
  kFloat,
};

DDP_EVERYWHERE bool IsInteger(Element type) {
  return type != Element::kBool && type != Element::kFloat;
}

// An integer is stored as this many floats, whose sum it is: the nearest float, the nearest to what
// that leaves, and the rest. So kernels that only move floats move integers too, and the first part
// is the integer converted to a float.
inline constexpr int kIntegerParts = 3;

// Modulo 2^64.
DDP_EVERYWHERE uint64_t BitsOfWhole(float whole) {
  return fabsf(whole) < 0x1p63F ? static_cast<uint64_t>(static_cast<int64_t>(whole))
                                : uint64_t{1} << 63;
}

DDP_EVERYWHERE int64_t JoinParts(const float* parts, int count) {
  uint64_t sum = 0;
  for (int i = 0; i < count; ++i) sum += BitsOfWhole(parts[i]);
  return static_cast<int64_t>(sum);
}

DDP_EVERYWHERE void SplitIntoParts(int64_t rest, float* parts, int count) {
  for (int i = 0; i < count; ++i) {
    parts[i] = static_cast<float>(rest);
    rest = static_cast<int64_t>(static_cast<uint64_t>(rest) - BitsOfWhole(parts[i]));
  }
}

// What overflows wraps around, as in PyTorch.
DDP_EVERYWHERE int64_t Wrapped(uint64_t bits, Element type) {
  // clang-format off
  switch (type) {
    case Element::kUint8: return static_cast<uint8_t>(bits);
    case Element::kInt8: return static_cast<int8_t>(bits);
    case Element::kUint16: return static_cast<uint16_t>(bits);
    case Element::kInt16: return static_cast<int16_t>(bits);
    case Element::kUint32: return static_cast<uint32_t>(bits);
    case Element::kInt32: return static_cast<int32_t>(bits);
    default: return static_cast<int64_t>(bits);
  }
  // clang-format on
}

DDP_EVERYWHERE uint64_t IntegerPower(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  auto square = static_cast<uint64_t>(base);
  for (auto left = static_cast<uint64_t>(exponent); left > 0; left /= 2, square *= square) {
    if (left % 2 == 1) result *= square;
  }
  return result;
}

DDP_EVERYWHERE bool Divides(Fn fn) { return fn == Fn::kDiv || fn == Fn::kFmod; }

// A divisor must not be 0. Quotients are cut toward 0.
DDP_EVERYWHERE int64_t EvaluateInteger(Fn fn, Element type, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool is_unsigned = type == Element::kUint64;
  const bool less = is_unsigned ? x < y : a < b;
  const uint64_t quotient = !Divides(fn) ? 0 : is_unsigned ? x / y : b == -1 ? 0 - x : a / b;
  // clang-format off
  switch (fn) {
    case Fn::kAdd: return Wrapped(x + y, type);
    case Fn::kSub: return Wrapped(x - y, type);
    case Fn::kMul: return Wrapped(x * y, type);
    case Fn::kDiv: return Wrapped(quotient, type);
    case Fn::kFmod: return Wrapped(x - quotient * y, type);
    case Fn::kPow: return Wrapped(IntegerPower(a, b), type);
    case Fn::kMax: return less ? b : a;
    case Fn::kMin: return less ? a : b;
    case Fn::kLess: return less;
    case Fn::kLessOrEqual: return less || a == b;
    case Fn::kEqual: return a == b;
    case Fn::kNotEqual: return a != b;
    case Fn::kBitAnd: return Wrapped(x & y, type);
    case Fn::kBitOr: return Wrapped(x | y, type);
    case Fn::kBitXor: return Wrapped(x ^ y, type);
    case Fn::kShiftLeft: return y < 64 ? Wrapped(x << y, type) : 0;
    case Fn::kShiftRight:
      return is_unsigned ? Wrapped(y < 64 ? x >> y : 0, type) : a >> (y < 64 ? y : 63);
    default: return a;
  }
  // clang-format on
}

// A kIntegerMap's settings. Each tensor has 1 or kIntegerParts floats for each element.
struct IntegerMap {
  // NaN marks what PyTorch would raise an error for, so that it shows in the loss.
  DDP_EVERYWHERE void Compute(const float* as, const float* bs, float* ys, int64_t element) const {
    const float* a = as + element * a_parts;
    const float* b = bs + element * b_parts;
    float* y = ys + element * y_parts;
    const Fn function = static_cast<Fn>(fn);
    const bool fails = isnan(*a) || isnan(*b) || (Divides(function) && *b == 0);
    SplitIntoParts(
        fails ? 0 : EvaluateInteger(function, type, JoinParts(a, a_parts), JoinParts(b, b_parts)),
        y, y_parts);
    if (fails) *y = NAN;
  }

  int32_t fn = 0;
  Element type = Element::kInt64;
  int32_t a_parts = 1;
  int32_t b_parts = 1;
  int32_t y_parts = 1;
};

// The order of kTopK: NaN is the largest, and of equals the first comes first. `at(i, part)` reads
// element i.
template <typename Read>
DDP_EVERYWHERE bool RanksBefore(const Read& at, int parts, bool largest, int i, int j) {
  for (int part = 0; part < parts; ++part) {
    const float a = at(i, part);
    const float b = at(j, part);
    if (a != b && !(isnan(a) && isnan(b))) return (a > b || isnan(a)) == largest;
  }
  return i < j;
}

}  // namespace ddp::engine
