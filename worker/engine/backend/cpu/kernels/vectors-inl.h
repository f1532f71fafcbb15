// What all kernels share. Highway includes this once for each instruction set, hence the toggle.
#if defined(DDP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_VECTORS_INL_H
#undef DDP_VECTORS_INL_H
#else
#define DDP_VECTORS_INL_H
#endif

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#define DDP_UNROLL _Pragma("GCC unroll 16")
// In the place of HWY_ATTR, for a lambda that the compiler would otherwise call from an inner loop.
#define DDP_INLINED __attribute__((always_inline)) HWY_ATTR

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector Zeros() { return hn::Zero(Floats()); }
HWY_INLINE Vector Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector vector, float* to) { hn::StoreU(vector, Floats(), to); }
HWY_INLINE void AddTo(Vector vector, float* to) { Store(hn::Add(Load(to), vector), to); }

// a * b + c, rounded once. Highway's own rounds twice on a processor that lacks the instruction.
#if HWY_NATIVE_FMA
template <typename V>
HWY_INLINE V Fma(V a, V b, V c) {
  return hn::MulAdd(a, b, c);
}
template <typename V>
HWY_INLINE V NegFma(V a, V b, V c) {
  return hn::NegMulAdd(a, b, c);
}
#else
template <typename V>
HWY_NOINLINE V Fma(V a, V b, V c) {
  constexpr hn::DFromV<V> kTag;
  float as[kLanes];
  float bs[kLanes];
  float cs[kLanes];
  hn::StoreU(a, kTag, as), hn::StoreU(b, kTag, bs), hn::StoreU(c, kTag, cs);
  for (size_t i = 0; i < hn::MaxLanes(kTag); ++i) {
    // The product is exact. Rounding the sum twice can only go wrong half-way between two floats.
    const double sum = double{as[i]} * bs[i] + cs[i];
    const bool is_tie = std::bit_cast<uint64_t>(sum) << 35 == uint64_t{1} << 63;
    cs[i] = is_tie ? std::fma(as[i], bs[i], cs[i]) : static_cast<float>(sum);
  }
  return hn::LoadU(kTag, cs);
}
template <typename V>
HWY_INLINE V NegFma(V a, V b, V c) {
  return Fma(hn::Neg(a), b, c);
}
#endif

template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadOr(Tag tag, const float* row, int64_t i, float otherwise) {
  return row == nullptr ? hn::Set(tag, otherwise) : hn::LoadU(tag, row + i);
}

// How many floats ahead a kernel asks for memory that it walks through in blocks.
inline constexpr int64_t kAhead = 2048;

// Lets NaN through, as PyTorch does, so that a diverged job shows in its loss.
template <typename V>
HWY_INLINE V Relu(V x) {
  return hn::IfThenZeroElse(hn::Le(x, hn::Zero(hn::DFromV<V>())), x);
}

// Calls body(tag, index) over [0, count): whole vectors first, single floats last.
template <typename Body>
HWY_INLINE void ForEachFloat(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(Floats(), index);
  if constexpr (kLanes == 16) {
    if (index + 8 <= count) body(hn::Half<Floats>(), std::exchange(index, index + 8));
  }
  for (; index < count; ++index) body(hn::CappedTag<float, 1>(), index);
}

HWY_INLINE void Copy(const float* from, int64_t count, float* to) {
  ForEachFloat(count, [=](auto tag, int64_t i)
                          HWY_ATTR { hn::StoreU(hn::LoadU(tag, from + i), tag, to + i); });
}

HWY_INLINE void Fill(float value, int64_t count, float* to) {
  ForEachFloat(count,
               [=](auto tag, int64_t i) HWY_ATTR { hn::StoreU(hn::Set(tag, value), tag, to + i); });
}

// Unlike Highway's, it lets NaN through. exp(x) = 2^n exp(r), with r small enough for its series.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> Exponential(Tag tag, hn::Vec<Tag> x) {
  const hn::RebindToSigned<Tag> ints;
  const auto number = [&](float value) HWY_ATTR { return hn::Set(tag, value); };
  // Adding this rounds to a whole number, and leaves the exponent of 2^n in the lowest bits.
  const auto rounder = number(0x1.8p23F + 127);
  const auto shifted = Fma(x, number(1.44269504F), rounder);
  const auto n = shifted - rounder;
  const auto r = NegFma(n, number(-2.12194440e-4F), NegFma(n, number(0.693359375F), x));
  auto series = Fma(number(1.0F / 720), r, number(1.0F / 120));
  series = Fma(Fma(series, r, number(1.0F / 24)), r, number(1.0F / 6));
  series = Fma(Fma(Fma(series, r, number(0.5F)), r, number(1)), r, number(1));
  const auto result = series * hn::BitCast(tag, hn::ShiftLeft<23>(hn::BitCast(ints, shifted)));
  return hn::IfThenZeroElse(x < number(-87.3F),
                            hn::IfThenElse(x > number(88.37F), number(INFINITY), result));
}

// Cuts [first, end) into tiles of at most kLargest, and calls body(size, start) with the size as
// a type. Sizes differ by at most one, because a tile of 1 would leave the multipliers idle.
template <int kLargest, typename Body>
HWY_INLINE void ForEachTile(int64_t first, int64_t end, const Body& body) {
  const int64_t tiles = (end - first + kLargest - 1) / kLargest;
  const int64_t full = end - first - tiles * (kLargest - 1);
  for (int64_t i = 0; i < full; ++i, first += kLargest) {
    body(std::integral_constant<int, kLargest>(), first);
  }
  if constexpr (kLargest > 1) {
    if (first < end) ForEachTile<kLargest - 1>(first, end, body);
  }
}

// The sums that a tile holds: 12 where there are 16 registers, and 24 where there are 32. The
// portable code takes the larger tiles too, so that every machine can test them.
inline constexpr int kTileSums = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SSE4 ? 12 : 24;

// With samples in the lanes.
inline constexpr int kTileColumns = 4;
constexpr int TileRows(int columns) { return std::min(kTileSums / columns, 6); }

// With channels in the lanes.
inline constexpr int kWideRows = 6;
inline constexpr int kWideVectors = kTileSums / kWideRows;
inline constexpr int64_t kPanel = kWideVectors * kLanes;
inline constexpr int64_t kWidestPanel = 4 * kWidestLanes;

// A block of a matrix product, held in registers.
template <int kRows, int kColumns>
struct Tile {
  template <typename Start>
  HWY_INLINE explicit Tile(const Start& start) {
    ForEach([&](int row, int column, Vector& sum) HWY_ATTR { sum = start(row, column); });
  }

  // sums[r][c] += left(r) * right(c). The shorter side stays in registers.
  template <typename Left, typename Right>
  HWY_INLINE void MultiplyAdd(const Left& left, const Right& right) {
    MultiplyAdd(left, right,
                [](Vector a, Vector b, Vector sum) HWY_ATTR { return Fma(a, b, sum); });
  }
  template <typename Left, typename Right, typename Product>
  HWY_INLINE void MultiplyAdd(const Left& left, const Right& right, const Product& product) {
    if constexpr (kRows <= kColumns) {
      Vector held[kRows];
      DDP_UNROLL for (int r = 0; r < kRows; ++r) held[r] = left(r);
      DDP_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Vector passing = right(c);
        DDP_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][c] = product(held[r], passing, sums[r][c]);
        }
      }
    } else {
      Vector held[kColumns];
      DDP_UNROLL for (int c = 0; c < kColumns; ++c) held[c] = right(c);
      DDP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vector passing = left(r);
        DDP_UNROLL for (int c = 0; c < kColumns; ++c) {
          sums[r][c] = product(passing, held[c], sums[r][c]);
        }
      }
    }
  }

  template <typename Body>
  HWY_INLINE void ForEach(const Body& body) {
    DDP_UNROLL for (int r = 0; r < kRows; ++r) {
      DDP_UNROLL for (int c = 0; c < kColumns; ++c) body(r, c, sums[r][c]);
    }
  }

  Vector sums[kRows][kColumns];
};

// Calls body.template operator()<rows, columns>(row, column) for tiles that cover a matrix,
// all rows of one strip of columns before the next.
template <typename Body>
HWY_INLINE void ForEachMatrixTile(int64_t rows, int64_t columns, const Body& body) {
  ForEachTile<kTileColumns>(0, columns, [&](auto width, int64_t column) HWY_ATTR {
    constexpr int kColumns = decltype(width)::value;
    ForEachTile<TileRows(kColumns)>(0, rows, [&](auto height, int64_t row) HWY_ATTR {
      body.template operator()<decltype(height)::value, kColumns>(row, column);
    });
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
