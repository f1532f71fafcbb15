#include "worker/engine/backend/cpu/kernels/linear.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/linear.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

void LinearForward(const Dense& dense, int64_t groups, const float* x, const float* weight,
                   const float* bias, bool relu, float* y) {
  const int64_t in = dense.in;
  const int64_t out = dense.out;
  const int64_t output_step = dense.transposed ? 1 : in;
  const int64_t input_step = dense.transposed ? out : 1;
  ForEachMatrixTile(out, groups, [&]<int R, int C>(int64_t output, int64_t group) HWY_ATTR {
    const float* weights = weight + output * output_step;
    const float* inputs = x + group * in * kLanes;
    Tile<R, C> tile([&](int r, int) HWY_ATTR { return Splat(bias ? bias[output + r] : 0); });
    for (int64_t k = 0; k < in; ++k) {
      tile.MultiplyAdd([&](int r)
                           HWY_ATTR { return Splat(weights[r * output_step + k * input_step]); },
                       [&](int c) HWY_ATTR { return Load(inputs + (c * in + k) * kLanes); });
    }
    float* outputs = y + (group * out + output) * kLanes;
    if (relu) tile.ForEach([](int, int, Vector& sum) HWY_ATTR { sum = Relu(sum); });
    tile.ForEach([&](int r, int c, Vector sum)
                     HWY_ATTR { Store(sum, outputs + (c * out + r) * kLanes); });
  });
}

void SumOuterProducts(int64_t samples, const float* a, int64_t a_size, const float* b,
                      int64_t b_size, float* out) {
  const int64_t vectors = DivideUp(b_size, kLanes);
  ForEachMatrixTile(a_size, vectors, [&]<int R, int C>(int64_t i, int64_t vector) HWY_ATTR {
    Tile<R, C> tile([](int, int) HWY_ATTR { return Zeros(); });
    const float* right = b + vector * kLanes;
    for (int64_t first = 0; first < samples; first += kLanes) {
      const float* left = a + first * a_size + i * kLanes;
      const int64_t lanes = std::min(kLanes, samples - first);
      for (int64_t lane = 0; lane < lanes; ++lane, right += vectors * kLanes) {
        tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(left[r * kLanes + lane]); },
                         [&](int c) HWY_ATTR { return Load(right + c * kLanes); });
      }
    }
    float* corner = out + i * b_size + vector * kLanes;
    const int64_t width = b_size - vector * kLanes;
    if (width >= C * kLanes) {
      tile.ForEach([&](int r, int c, Vector sum)
                       HWY_ATTR { Store(sum, corner + r * b_size + c * kLanes); });
      return;
    }
    float spill[R][C * kLanes];
    tile.ForEach([&](int r, int c, Vector sum) HWY_ATTR { Store(sum, spill[r] + c * kLanes); });
    for (int r = 0; r < R; ++r) std::copy_n(spill[r], width, corner + r * b_size);
  });
}

void SumSamples(int64_t groups, int64_t pitch, const float* a, int64_t size, float* out) {
  for (int64_t i = 0; i < size; ++i) out[i] = SumOfGroups(a + i * kLanes, groups, pitch);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(LinearForward);
HWY_EXPORT(SumOuterProducts);
HWY_EXPORT(SumSamples);

void LinearForward(const Dense& dense, int64_t groups, const float* x, const float* weight,
                   const float* bias, bool relu, float* y) {
  HWY_DYNAMIC_DISPATCH(LinearForward)(dense, groups, x, weight, bias, relu, y);
}

void SumOuterProducts(int64_t samples, const float* a, int64_t a_size, const float* b,
                      int64_t b_size, float* out) {
  HWY_DYNAMIC_DISPATCH(SumOuterProducts)(samples, a, a_size, b, b_size, out);
}

void SumSamples(int64_t groups, int64_t pitch, const float* a, int64_t size, float* out) {
  HWY_DYNAMIC_DISPATCH(SumSamples)(groups, pitch, a, size, out);
}

}  // namespace ddp::engine::cpu
#endif
