#include "worker/cpu/kernels/norm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/cpu/kernels/norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

template <typename Tag>
HWY_INLINE hn::Vec<Tag> LoadOr(Tag tag, const float* row, int64_t i, float otherwise) {
  return row == nullptr ? hn::Set(tag, otherwise) : hn::LoadU(tag, row + i);
}

void LayerNormRows(const Node& node, float* const* buffers) {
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
      hn::StoreU(hn::MulAdd(distance(tag, i) * hn::Set(tag, inverse), LoadOr(tag, scale, i, 1),
                            LoadOr(tag, bias, i, 0)),
                 tag, y + i);
    });
  }
}

void LayerNormGradient(const Node& node, float* const* buffers) {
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
      hn::StoreU(hn::NegMulAdd(unit, hn::Set(tag, slope), scaled(tag, i) - hn::Set(tag, level)) *
                     hn::Set(tag, inverse),
                 tag, dx + i);
      if (dscale != nullptr)
        hn::StoreU(hn::MulAdd(given, unit, hn::LoadU(tag, dscale + i)), tag, dscale + i);
      if (dbias != nullptr) hn::StoreU(given + hn::LoadU(tag, dbias + i), tag, dbias + i);
    });
  }
}

// sums[c] and sums[channels + c] get the column sums of a and of a * b, which terms(tag, place,
// channel, a, b) sets. They are added in three levels, for which `sums` has room twice over.
template <typename Terms>
HWY_INLINE void SumColumns(const Slab& slab, float* sums, const Terms& terms) {
  constexpr int64_t kRowsAtOnce = 8;
  constexpr int64_t kRowsALevel = 512;
  const int64_t channels = slab.length;
  float* partial = sums + 2 * channels;
  Fill(0, 4 * channels, sums);
  for (int64_t first = 0; first < slab.outer; first += kRowsAtOnce) {
    const int64_t end = std::min(first + kRowsAtOnce, slab.outer);
    ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR {
      auto plain = hn::LoadU(tag, partial + c);
      auto product = hn::LoadU(tag, partial + channels + c);
      for (int64_t at = first * channels + c; at < end * channels; at += channels) {
        decltype(plain) a;
        decltype(plain) b;
        terms(tag, at, c, a, b);
        plain = plain + a;
        product = hn::MulAdd(a, b, product);
      }
      hn::StoreU(plain, tag, partial + c);
      hn::StoreU(product, tag, partial + channels + c);
    });
    if (end % kRowsALevel != 0 && end < slab.outer) continue;
    for (int64_t c = 0; c < 2 * channels; ++c) sums[c] += std::exchange(partial[c], 0);
  }
}

template <typename Body>
HWY_INLINE void ForEachCell(const Slab& slab, const Body& body) {
  const int64_t channels = slab.length;
  for (int64_t first = 0, end = slab.outer * channels; first < end; first += channels)
    ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR { body(tag, first + c, c); });
}

void BatchNormColumns(const Node& node, int64_t samples, float* const* buffers) {
  const int64_t channels = node.slab.length;
  const float* x = buffers[0];
  const float* bias = buffers[2];
  float* y = buffers[5];
  float* mean = buffers[6];
  float* sums = buffers[9];
  float* gain = sums + 4 * channels;
  // Measured from the first row, so that a large mean does not swamp the variance.
  SumColumns(node.slab, sums, [=](auto tag, int64_t at, int64_t c, auto& a, auto& b) HWY_ATTR {
    a = b = hn::LoadU(tag, x + at) - hn::LoadU(tag, x + c);
  });
  const auto rows = static_cast<float>(node.slab.outer);
  const float pull = node.norm.momentum * static_cast<float>(samples);
  for (int64_t c = 0; c < channels; ++c) {
    const float drift = sums[c] / rows;
    const float variance = std::max(sums[channels + c] / rows - drift * drift, 0.0F);
    mean[c] = x[c] + drift;
    mean[channels + c] = 1 / std::sqrt(variance + node.norm.epsilon);
    gain[c] = mean[channels + c] * buffers[1][c];
    buffers[7][c] = pull * (mean[c] - buffers[3][c]);
    buffers[8][c] = rows > 1 ? pull * (variance * rows / (rows - 1) - buffers[4][c]) : 0;
  }
  ForEachCell(node.slab, [=, relu = node.relu, ceiling = node.ceiling](auto tag, int64_t at,
                                                                       int64_t c) HWY_ATTR {
    auto result = hn::MulAdd(hn::LoadU(tag, x + at) - hn::LoadU(tag, mean + c),
                             hn::LoadU(tag, gain + c), hn::LoadU(tag, bias + c));
    if (relu)
      result =
          hn::IfThenElse(result > hn::Set(tag, ceiling), hn::Set(tag, ceiling), Rectify(result));
    hn::StoreU(result, tag, y + at);
  });
}

void BatchNormGradient(const Node& node, float* const* buffers) {
  const int64_t channels = node.slab.length;
  const float* dy = buffers[0];
  const float* x = buffers[1];
  const float* mean = buffers[2];
  const float* inverse = mean + channels;
  const float* bias = buffers[4];
  float* dx = buffers[5];
  float* sums = buffers[8];
  float* gain = sums + 4 * channels;
  for (int64_t c = 0; c < channels; ++c) gain[c] = inverse[c] * buffers[3][c];
  const auto terms = [=, relu = node.relu, ceiling = node.ceiling](
                         auto tag, int64_t at, int64_t c, auto& given, auto& distance) HWY_ATTR {
    given = hn::LoadU(tag, dy + at);
    distance = hn::LoadU(tag, x + at) - hn::LoadU(tag, mean + c);
    if (!relu) return;
    const auto result = hn::MulAdd(distance, hn::LoadU(tag, gain + c), hn::LoadU(tag, bias + c));
    given =
        hn::IfThenZeroElse(hn::Or(result <= hn::Zero(tag), result >= hn::Set(tag, ceiling)), given);
  };
  SumColumns(node.slab, sums, terms);
  const auto rows = static_cast<float>(node.slab.outer);
  for (int64_t c = 0; c < channels; ++c) {
    buffers[6][c] = sums[channels + c] * inverse[c];
    buffers[7][c] = sums[c];
    sums[c] /= rows;
    sums[channels + c] *= inverse[c] * inverse[c] / rows;
  }
  if (dx == nullptr) return;
  ForEachCell(node.slab, [=](auto tag, int64_t at, int64_t c) HWY_ATTR {
    hn::Vec<decltype(tag)> given;
    hn::Vec<decltype(tag)> distance;
    terms(tag, at, c, given, distance);
    const auto rest = hn::NegMulAdd(distance, hn::LoadU(tag, sums + channels + c),
                                    given - hn::LoadU(tag, sums + c));
    hn::StoreU(rest * hn::LoadU(tag, gain + c), tag, dx + at);
  });
}

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::cpu {

HWY_EXPORT(LayerNormRows);
HWY_EXPORT(LayerNormGradient);
HWY_EXPORT(BatchNormColumns);
HWY_EXPORT(BatchNormGradient);

void LayerNormRows(const Node& node, float* const* buffers) {
  HWY_DYNAMIC_DISPATCH(LayerNormRows)(node, buffers);
}

void LayerNormGradient(const Node& node, float* const* buffers) {
  HWY_DYNAMIC_DISPATCH(LayerNormGradient)(node, buffers);
}

void BatchNormColumns(const Node& node, int64_t samples, float* const* buffers) {
  HWY_DYNAMIC_DISPATCH(BatchNormColumns)(node, samples, buffers);
}

void BatchNormGradient(const Node& node, float* const* buffers) {
  HWY_DYNAMIC_DISPATCH(BatchNormGradient)(node, buffers);
}

}  // namespace ddp::cpu
#endif
