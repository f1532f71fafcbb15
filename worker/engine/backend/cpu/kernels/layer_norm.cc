#include "worker/engine/backend/cpu/kernels/layer_norm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/layer_norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

void LayerNormRows(const Node& node, const Elements* buffers) {
  const int64_t count = node.slab.length;
  const float* scale = buffers[1];
  const float* bias = buffers[2];
  for (int64_t row = 0; row < node.slab.outer; ++row) {
    const float* x = buffers[0] + row * count;
    float* y = buffers[3] + row * count;
    const auto mean_of = [&](const auto& term)
                             HWY_ATTR { return SumOver(count, term) / static_cast<float>(count); };
    const float mean = node.norm.centered ? mean_of([=](auto tag, int64_t i)
                                                        HWY_ATTR { return hn::LoadU(tag, x + i); })
                                          : 0;
    const auto distance = [=](auto tag, int64_t i)
                              HWY_ATTR { return hn::LoadU(tag, x + i) - hn::Set(tag, mean); };
    const float variance =
        mean_of([=](auto tag, int64_t i) HWY_ATTR { return distance(tag, i) * distance(tag, i); });
    const float inverse = 1 / std::sqrt(variance + node.norm.epsilon);
    buffers[4][2 * row] = mean;
    buffers[4][2 * row + 1] = inverse;
    ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
      hn::StoreU(Fma(distance(tag, i) * hn::Set(tag, inverse), LoadOr(tag, scale, i, 1),
                     LoadOr(tag, bias, i, 0)),
                 tag, y + i);
    });
  }
}

void LayerNormGradient(const Node& node, const Elements* buffers) {
  const int64_t count = node.slab.length;
  const float* scale = buffers[3];
  float* dscale = buffers[5];
  float* dbias = buffers[6];
  for (float* sums : {dscale, dbias}) {
    if (sums != nullptr) Fill(0, count, sums);
  }
  for (int64_t row = 0; row < node.slab.outer; ++row) {
    const float* dy = buffers[0] + row * count;
    const float* x = buffers[1] + row * count;
    float* dx = buffers[4] + row * count;
    const float mean = buffers[2][2 * row];
    const float inverse = buffers[2][2 * row + 1];
    const auto normal = [=](auto tag, int64_t i) HWY_ATTR {
      return (hn::LoadU(tag, x + i) - hn::Set(tag, mean)) * hn::Set(tag, inverse);
    };
    const auto scaled = [=](auto tag, int64_t i)
                            HWY_ATTR { return hn::LoadU(tag, dy + i) * LoadOr(tag, scale, i, 1); };
    const float level = node.norm.centered ? SumOver(count, scaled) / static_cast<float>(count) : 0;
    const float slope = SumOver(count, [=](auto tag, int64_t i)
                                           HWY_ATTR { return scaled(tag, i) * normal(tag, i); }) /
                        static_cast<float>(count);
    ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
      const auto given = hn::LoadU(tag, dy + i);
      const auto unit = normal(tag, i);
      hn::StoreU(NegFma(unit, hn::Set(tag, slope), scaled(tag, i) - hn::Set(tag, level)) *
                     hn::Set(tag, inverse),
                 tag, dx + i);
      if (dscale != nullptr)
        hn::StoreU(Fma(given, unit, hn::LoadU(tag, dscale + i)), tag, dscale + i);
      if (dbias != nullptr) hn::StoreU(given + hn::LoadU(tag, dbias + i), tag, dbias + i);
    });
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(LayerNormRows);
HWY_EXPORT(LayerNormGradient);

void LayerNormRows(const Node& node, const Elements* buffers) {
  HWY_DYNAMIC_DISPATCH(LayerNormRows)(node, buffers);
}

void LayerNormGradient(const Node& node, const Elements* buffers) {
  HWY_DYNAMIC_DISPATCH(LayerNormGradient)(node, buffers);
}

}  // namespace ddp::engine::cpu
#endif
