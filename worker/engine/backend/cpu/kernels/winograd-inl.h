// What Winograd's transforms share. Highway includes this once for each instruction set, hence the
// toggle.
#if defined(DDP_WINOGRAD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_WINOGRAD_INL_H
#undef DDP_WINOGRAD_INL_H
#else
#define DDP_WINOGRAD_INL_H
#endif

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// Row kRow of a constant matrix, times `line`. Its zeros and ones cost nothing.
template <const auto& kMatrix, size_t kRow, size_t kColumn = kMatrix[0].size() - 1,
          bool kFirst = true>
HWY_INLINE Vector Combine(const Vector* line, Vector sum = Zeros()) {
  constexpr float kFactor = kMatrix[kRow][kColumn];
  if constexpr (kFactor != 0 && kFirst) {
    sum = kFactor == 1 ? line[kColumn] : line[kColumn] * Splat(kFactor);
  } else if constexpr (kFactor != 0) {
    sum = Fma(line[kColumn], Splat(kFactor), sum);
  }
  if constexpr (kColumn == 0) {
    return sum;
  } else {
    return Combine<kMatrix, kRow, kColumn - 1, (kFirst && kFactor == 0)>(line, sum);
  }
}

template <const auto& kMatrix, size_t kRow = 0, typename Write>
HWY_INLINE void TransformLine(const Vector* line, const Write& write) {
  write(int64_t{kRow}, Combine<kMatrix, kRow>(line));
  if constexpr (kRow + 1 < kMatrix.size()) TransformLine<kMatrix, kRow + 1>(line, write);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
