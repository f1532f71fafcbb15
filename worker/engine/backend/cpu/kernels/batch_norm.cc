#include "worker/engine/backend/cpu/kernels/batch_norm.h"

#include "common/base/range.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/batch_norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// One vector of channels, whose figures stay in registers for a block of rows.
template <typename Tag>
struct Channels {
  using V = hn::Vec<Tag>;

  HWY_INLINE Channels(Tag /*tag*/, const BatchNorm& norm, int64_t c)
      : mean(Read(norm.moments + c)),
        gain(Read(norm.moments + norm.channels + c) * Read(norm.scale + c)),
        bias(Read(norm.bias + c)),
        ceiling(hn::Set(Tag(), norm.ceiling)),
        relu(norm.relu) {}

  HWY_INLINE static V Read(const float* at) { return hn::LoadU(Tag(), at); }

  HWY_INLINE V Result(V distance) const {
    const V result = Fma(distance, gain, bias);
    return relu ? hn::IfThenElse(result > ceiling, ceiling, Relu(result)) : result;
  }

  HWY_INLINE V LetThrough(V gradient, V distance) const {
    if (!relu) return gradient;
    const V result = Fma(distance, gain, bias);
    return hn::IfThenZeroElse(hn::Or(result <= hn::Zero(Tag()), result >= ceiling), gradient);
  }

  V mean, gain, bias, ceiling;
  bool relu;
};

constexpr int64_t kRowsAtOnce = 8;

// Calls body(tag, channel, first, end) for the places first, first + channels, ... before end.
template <typename Body>
HWY_INLINE void ForEachBlock(int64_t channels, Range rows, const Body& body) {
  for (int64_t row = rows.first; row < rows.end; row += kRowsAtOnce) {
    const int64_t end = std::min(row + kRowsAtOnce, rows.end) * channels;
    ForEachFloat(channels,
                 [&](auto tag, int64_t c) HWY_ATTR { body(tag, c, row * channels + c, end); });
  }
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> Stream(Tag tag, const float* at) {
  __builtin_prefetch(at + kAhead);
  return hn::LoadU(tag, at);
}

// In three levels, so that rounding errors grow slowly. add(tag, channel, first, end, a, b) adds a
// block's terms to a and b.
template <typename Add>
HWY_INLINE void SumColumns(const BatchNorm& norm, float* sums, const Add& add) {
  constexpr int64_t kRowsALevel = 512;
  const int64_t channels = norm.channels;
  float* partial = sums + 2 * channels;
  for (Range level; level.end < norm.rows;) {
    level = {level.end, std::min(level.end + kRowsALevel, RoundUp(level.end + 1, norm.unit))};
    Fill(0, 2 * channels, partial);
    ForEachBlock(channels, level, [&](auto tag, int64_t c, int64_t first, int64_t end) HWY_ATTR {
      auto a = hn::Zero(tag);
      auto b = hn::Zero(tag);
      add(tag, c, first, end, a, b);
      hn::StoreU(a + hn::LoadU(tag, partial + c), tag, partial + c);
      hn::StoreU(b + hn::LoadU(tag, partial + channels + c), tag, partial + channels + c);
    });
    ForEachFloat(2 * channels, [=](auto tag, int64_t c) HWY_ATTR {
      hn::StoreU(hn::LoadU(tag, sums + c) + hn::LoadU(tag, partial + c), tag, sums + c);
    });
  }
}

void SumForBatchNorm(const BatchNorm& norm, const float* x, const float* pivot, float* sums) {
  SumColumns(norm, sums,
             [=](auto tag, int64_t c, int64_t at, int64_t end, auto& a, auto& b) HWY_ATTR {
               for (const auto origin = hn::LoadU(tag, pivot + c); at < end; at += norm.channels) {
                 const auto distance = Stream(tag, x + at) - origin;
                 a = a + distance;
                 b = Fma(distance, distance, b);
               }
             });
}

void ApplyBatchNorm(const BatchNorm& norm, const float* x, float* y) {
  ForEachBlock(norm.channels, {0, norm.rows},
               [=](auto tag, int64_t c, int64_t at, int64_t end) HWY_ATTR {
                 for (const Channels own(tag, norm, c); at < end; at += norm.channels) {
                   __builtin_prefetch(y + at + kAhead, 1);
                   hn::StoreU(own.Result(Stream(tag, x + at) - own.mean), tag, y + at);
                 }
               });
}

void SumForBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x, float* sums) {
  SumColumns(norm, sums,
             [=](auto tag, int64_t c, int64_t at, int64_t end, auto& a, auto& b) HWY_ATTR {
               for (const Channels own(tag, norm, c); at < end; at += norm.channels) {
                 const auto distance = Stream(tag, x + at) - own.mean;
                 const auto given = own.LetThrough(Stream(tag, dy + at), distance);
                 a = a + given;
                 b = Fma(given, distance, b);
               }
             });
}

void ApplyBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x,
                            const float* trend, float* dx) {
  ForEachBlock(norm.channels, {0, norm.rows},
               [=](auto tag, int64_t c, int64_t at, int64_t end) HWY_ATTR {
                 const auto level = hn::LoadU(tag, trend + c);
                 const auto slope = hn::LoadU(tag, trend + norm.channels + c);
                 for (const Channels own(tag, norm, c); at < end; at += norm.channels) {
                   const auto distance = Stream(tag, x + at) - own.mean;
                   const auto given = own.LetThrough(Stream(tag, dy + at), distance);
                   __builtin_prefetch(dx + at + kAhead, 1);
                   hn::StoreU(NegFma(distance, slope, given - level) * own.gain, tag, dx + at);
                 }
               });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(SumForBatchNorm);
HWY_EXPORT(ApplyBatchNorm);
HWY_EXPORT(SumForBatchNormGradient);
HWY_EXPORT(ApplyBatchNormGradient);

void SumForBatchNorm(const BatchNorm& norm, const float* x, const float* pivot, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumForBatchNorm)(norm, x, pivot, sums);
}

void ApplyBatchNorm(const BatchNorm& norm, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(ApplyBatchNorm)(norm, x, y);
}

void SumForBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumForBatchNormGradient)(norm, dy, x, sums);
}

void ApplyBatchNormGradient(const BatchNorm& norm, const float* dy, const float* x,
                            const float* trend, float* dx) {
  HWY_DYNAMIC_DISPATCH(ApplyBatchNormGradient)(norm, dy, x, trend, dx);
}

}  // namespace ddp::engine::cpu
#endif
