#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): CUDA has these names in no namespace.

#include <cstdint>

#ifdef __CUDACC__
#define DDP_EVERYWHERE __host__ __device__ inline
#else
#define DDP_EVERYWHERE inline
#endif

// The functions of single numbers that formulas are made of. The import and the GPU share them.
namespace ddp::engine {

// Truth is 1 and falsehood 0.
enum class Fn : uint8_t {
  kInput,
  kConstant,
  kRandom,  // Uniform in [0, 1).
  // Of a.
  kRelu,
  kAbs,
  kSqrt,
  kExp,
  kLog,
  kLog1p,
  kTanh,
  kErf,
  kSigmoid,
  kSin,
  kCos,
  kFloor,
  kRound,
  kTrunc,
  // Of a and b.
  kAdd,
  kSub,
  kMul,
  kDiv,
  kMax,
  kMin,
  kPow,
  kFmod,
  kLess,
  kLessOrEqual,
  kEqual,
  kNotEqual,
  kGate,       // a, or 0 where b <= 0.
  kSurrogate,  // a, but the gradient goes to b.
  kReplace,    // b.
  // Of two integers.
  kBitAnd,
  kBitOr,
  kBitXor,
  kShiftLeft,
  kShiftRight,
  // Of a, b and c.
  kWhere,  // b where a holds, otherwise c.
  kClamp,  // a within [b, c].
  kCount,
};

DDP_EVERYWHERE int OperandsOf(Fn fn) {
  return fn < Fn::kRelu ? 0 : fn < Fn::kAdd ? 1 : fn < Fn::kWhere ? 2 : 3;
}

DDP_EVERYWHERE bool Compares(Fn fn) { return fn >= Fn::kLess && fn <= Fn::kNotEqual; }

// The functions whose results IEEE 754 fixes. NaN passes through, as in PyTorch, so that a diverged
// job shows in its loss.
template <typename T>
DDP_EVERYWHERE T EvaluateBasic(Fn fn, T a, T b, T c) {
  // clang-format off
  switch (fn) {
    case Fn::kRelu: return a <= 0 ? 0 : a;
    case Fn::kAbs: return fabs(a);
    case Fn::kSqrt: return sqrt(a);
    case Fn::kFloor: return floor(a);
    case Fn::kRound: return rint(a);
    case Fn::kTrunc: return trunc(a);
    case Fn::kAdd: return a + b;
    case Fn::kSub: return a - b;
    case Fn::kMul: return a * b;
    case Fn::kDiv: return a / b;
    case Fn::kMax: return a < b || isnan(b) ? b : a;
    case Fn::kMin: return a > b || isnan(b) ? b : a;
    case Fn::kFmod: return fmod(a, b);
    case Fn::kLess: return a < b;
    case Fn::kLessOrEqual: return a <= b;
    case Fn::kEqual: return a == b;
    case Fn::kNotEqual: return a != b;
    case Fn::kGate: return b <= 0 ? 0 : a;
    case Fn::kReplace: return b;
    case Fn::kWhere: return a != 0 ? b : c;
    case Fn::kClamp: return a > c || b > c ? c : a < b ? b : a;
    default: return a;
  }
  // clang-format on
}

// For GPUs. The host has EvaluatePortably.
template <typename T>
DDP_EVERYWHERE T Evaluate(Fn fn, T a, T b, T c) {
  // clang-format off
  switch (fn) {
    case Fn::kExp: return exp(a);
    case Fn::kLog: return log(a);
    case Fn::kLog1p: return log1p(a);
    case Fn::kTanh: return tanh(a);
    case Fn::kErf: return erf(a);
    case Fn::kSigmoid: return 1 / (1 + exp(-a));
    case Fn::kSin: return sin(a);
    case Fn::kCos: return cos(a);
    case Fn::kPow: return pow(a, b);
    default: return EvaluateBasic(fn, a, b, c);
  }
  // clang-format on
}

inline constexpr uint32_t kMixFirst = 0x7feb352d;
inline constexpr uint32_t kMixSecond = 0x846ca68b;

// A bijection in which every bit of the result depends on every bit of `x`.
DDP_EVERYWHERE uint32_t MixBits(uint32_t x) {
  x = (x ^ x >> 16) * kMixFirst;
  x = (x ^ x >> 15) * kMixSecond;
  return x ^ x >> 16;
}

// Random numbers without state: each is a hash of a key and its own index.
struct RandomKey {
  DDP_EVERYWHERE RandomKey With(uint32_t word) const {
    const uint32_t mixed = MixBits(low + MixBits(word ^ high));
    return {mixed, MixBits(high + mixed + kMixFirst)};
  }
  DDP_EVERYWHERE uint32_t Bits(uint32_t index) const {
    return MixBits(MixBits(index ^ low) + high);
  }
  DDP_EVERYWHERE float Uniform(uint32_t index) const {
    return static_cast<float>(Bits(index) >> 8) * 0x1p-24F;
  }

  uint32_t low;
  uint32_t high;
};

}  // namespace ddp::engine
