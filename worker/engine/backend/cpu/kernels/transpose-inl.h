// Transposing in registers. Highway includes this once for each instruction set, hence the toggle.
#if defined(DDP_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_TRANSPOSE_INL_H
#undef DDP_TRANSPOSE_INL_H
#else
#define DDP_TRANSPOSE_INL_H
#endif

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

#if HWY_TARGET != HWY_SCALAR
// Four floats from every fourth row, so that the shuffles after it stay within 128 bits.
template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadQuads(Tag tag, const float* from, int64_t pitch) {
  if constexpr (hn::MaxLanes(Tag()) == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, LoadQuads(half, from + hn::MaxLanes(half) * pitch, pitch),
                       LoadQuads(half, from, pitch));
  }
}
#endif

// to[column][row] = from[row][column]. A caller that comes back for the next rows wants kFetchNext.
template <bool kFetchNext = false>
HWY_INLINE void Transpose(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                          float* to, int64_t to_pitch) {
  const auto singly = [&](int64_t row, int64_t first_column) {
    for (int64_t column = first_column; column < columns; ++column)
      to[column * to_pitch + row] = from[row * from_pitch + column];
  };
  int64_t row = 0;
#if HWY_TARGET != HWY_SCALAR
  for (; row + kLanes <= rows; row += kLanes) {
    int64_t column = 0;
    for (; column + 4 <= columns; column += 4) {
      const float* corner = from + row * from_pitch + column;
      Vector quads[4];
      DDP_UNROLL for (int i = 0; i < 4; ++i) quads[i] =
          LoadQuads(Floats(), corner + i * from_pitch, from_pitch);
      const Vector low_even = hn::InterleaveLower(Floats(), quads[0], quads[2]);
      const Vector low_odd = hn::InterleaveLower(Floats(), quads[1], quads[3]);
      const Vector high_even = hn::InterleaveUpper(Floats(), quads[0], quads[2]);
      const Vector high_odd = hn::InterleaveUpper(Floats(), quads[1], quads[3]);
      float* out = to + column * to_pitch + row;
      Store(hn::InterleaveLower(Floats(), low_even, low_odd), out);
      Store(hn::InterleaveUpper(Floats(), low_even, low_odd), out + to_pitch);
      Store(hn::InterleaveLower(Floats(), high_even, high_odd), out + 2 * to_pitch);
      Store(hn::InterleaveUpper(Floats(), high_even, high_odd), out + 3 * to_pitch);
      if constexpr (kFetchNext) {
        DDP_UNROLL for (int i = 0; i < kLanes; i += 4)
            __builtin_prefetch(corner + (kLanes + i + column / 4 % 4) * from_pitch, 0, 2);
      }
    }
    for (int64_t lane = 0; column < columns && lane < kLanes; ++lane) singly(row + lane, column);
  }
#endif
  for (; row < rows; ++row) singly(row, 0);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
