#include "worker/engine/backend/cpu/kernels/small_gemm.h"

#include "common/base/range.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/small_gemm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/transpose-inl.h"
#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

template <int R, int V>
HWY_NOINLINE void MultiplySmallTile(const SmallGemm& gemm, int64_t row, int64_t column) {
  Tile<R, V> tile([](int, int) HWY_ATTR { return Zeros(); });
  const int64_t pitch = gemm.left_pitch;
  const float* left = gemm.left + row * pitch;
  const float* right = gemm.right + column;
  _Pragma("GCC unroll 2") for (int64_t k = gemm.depth; k > 0; --k) {
    tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(left[r * pitch]); },
                     [&](int v) HWY_ATTR { return Load(right + v * kLanes); });
    left += gemm.left_step, right += gemm.right_pitch;
  }
  const Vector scale = Splat(gemm.scale);
  const bool adds = gemm.adds;
  const int64_t out_pitch = gemm.out_pitch;
  float* corner = gemm.out + row * out_pitch + column;
  tile.ForEach([&](int r, int v, Vector sum) HWY_ATTR {
    float* out = corner + r * out_pitch + v * kLanes;
    Store(Fma(sum, scale, adds ? Load(out) : Zeros()), out);
  });
}

void Multiply(const SmallGemm& gemm) {
  ForEachTile<kWideVectors>(
      0, DivideUp(gemm.columns, kLanes), [&](auto width, int64_t vector) HWY_ATTR {
        ForEachTile<kWideRows>(0, gemm.rows, [&](auto height, int64_t row) HWY_ATTR {
          MultiplySmallTile<decltype(height)::value, decltype(width)::value>(gemm, row,
                                                                             vector * kLanes);
        });
      });
}

void TransposeMatrix(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                     float* to, int64_t to_pitch) {
  Transpose(from, from_pitch, rows, columns, to, to_pitch);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(Multiply);
HWY_EXPORT(TransposeMatrix);

void Multiply(const SmallGemm& gemm) { HWY_DYNAMIC_DISPATCH(Multiply)(gemm); }

void TransposeMatrix(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                     float* to, int64_t to_pitch) {
  HWY_DYNAMIC_DISPATCH(TransposeMatrix)(from, from_pitch, rows, columns, to, to_pitch);
}

}  // namespace ddp::engine::cpu
#endif
