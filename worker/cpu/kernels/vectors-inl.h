// What all kernels share. Highway includes this once for each instruction set, hence the toggle.
#if defined(DDP_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_VECTORS_INL_H
#undef DDP_VECTORS_INL_H
#else
#define DDP_VECTORS_INL_H
#endif

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <hwy/highway.h>

#define DDP_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector Zeros() { return hn::Zero(Floats()); }
HWY_INLINE Vector Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector vector, float* to) { hn::StoreU(vector, Floats(), to); }
HWY_INLINE void AddTo(Vector vector, float* to) { Store(hn::Add(Load(to), vector), to); }
HWY_INLINE float SumOfLanes(Vector vector) { return hn::GetLane(hn::SumOfLanes(Floats(), vector)); }

// Lets NaN through, as PyTorch does, so that a diverged job shows in its loss.
HWY_INLINE Vector Rectify(Vector x) { return hn::IfThenZeroElse(hn::Le(x, Zeros()), x); }

// Calls body(tag, index) over [0, count): whole vectors first, then single floats.
template <typename Body>
HWY_INLINE void ForEachFloat(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(Floats(), index);
  for (; index < count; ++index) body(hn::CappedTag<float, 1>(), index);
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

// 12 sums and 4 operands fill AVX2's 16 registers.
inline constexpr int kTileColumns = 4;
constexpr int TileRows(int columns) { return columns > 2 ? 12 / columns : 6; }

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
    if constexpr (kRows <= kColumns) {
      Vector held[kRows];
      DDP_UNROLL for (int r = 0; r < kRows; ++r) held[r] = left(r);
      DDP_UNROLL for (int c = 0; c < kColumns; ++c) {
        const Vector passing = right(c);
        DDP_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][c] = hn::MulAdd(held[r], passing, sums[r][c]);
        }
      }
    } else {
      Vector held[kColumns];
      DDP_UNROLL for (int c = 0; c < kColumns; ++c) held[c] = right(c);
      DDP_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vector passing = left(r);
        DDP_UNROLL for (int c = 0; c < kColumns; ++c) {
          sums[r][c] = hn::MulAdd(passing, held[c], sums[r][c]);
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

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
