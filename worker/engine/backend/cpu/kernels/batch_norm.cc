#include "worker/engine/backend/cpu/kernels/batch_norm.h"

#include "common/base/range.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/batch_norm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// One vector of channels, whose figures stay in registers for a block of rows. Without a ReLU, its
// limits are NaN, which nothing passes.
template <typename Tag>
struct Channels {
  using V = hn::Vec<Tag>;

  HWY_INLINE Channels(Tag /*tag*/, const BatchNorm& norm, int64_t c)
      : mean(Figures(norm.moments + c)),
        gain(Figures(norm.moments + norm.channels + c) * Figures(norm.scale + c)),
        bias(Figures(norm.bias + c)),
        floor(hn::Set(Tag(), norm.relu ? 0 : NAN)),
        ceiling(hn::Set(Tag(), norm.relu ? norm.ceiling : NAN)) {}

  HWY_INLINE static V Figures(const float* at) { return hn::LoadU(Tag(), at); }

  HWY_INLINE V Result(V distance) const {
    const V result = Fma(distance, gain, bias);
    return hn::IfThenZeroElse(result <= floor, hn::IfThenElse(result > ceiling, ceiling, result));
  }

  HWY_INLINE V LetThrough(V gradient, V distance) const {
    const V result = Fma(distance, gain, bias);
    return hn::IfThenZeroElse(result <= floor, hn::IfThenZeroElse(result >= ceiling, gradient));
  }

  V mean, gain, bias, floor, ceiling;
};

// A block's elements in one vector of channels. They are visited down the rows, while the next
// block is asked for in the order of memory.
struct Strip {
  template <typename Body>
  HWY_INLINE void ForEach(const Body& body) const {
    int64_t ahead = next;
    _Pragma("GCC unroll 2") for (int64_t at = first; at < end; at += pitch, ahead += kLanes)
        body(at, ahead);
  }

  int64_t channel, first, end, pitch, next;
};

// Calls body(tag, strip).
template <typename Body>
HWY_INLINE void ForEachStrip(int64_t channels, Range rows, const Body& body) {
  for (int64_t row = rows.first; row < rows.end; row += kBatchNormRows) {
    const int64_t end = std::min(row + kBatchNormRows, rows.end) * channels;
    ForEachFloat(channels, [&](auto tag, int64_t c) DDP_INLINED {
      body(tag, Strip{c, row * channels + c, end, channels, end + kAhead / 2 + c * kBatchNormRows});
    });
  }
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> Stream(Tag tag, Elements from, int64_t at, int64_t ahead) {
  __builtin_prefetch((from + ahead).data);
  return Read(tag, from, at);
}

// Calls body(arrays...) in a form in which the compiler knows if they are all float32.
template <typename Body, typename... Arrays>
HWY_INLINE void Specialized(const Body& body, Arrays... arrays) {
  (arrays.narrow || ...) ? body(arrays...) : body(Elements(arrays.data, false)...);
}

// In three levels, so that rounding errors grow slowly. add(tag, strip, a, b) adds its terms to a
// and b.
template <typename Add>
HWY_INLINE void SumColumns(const BatchNorm& norm, float* sums, const Add& add) {
  constexpr int64_t kRowsALevel = 512;
  const int64_t channels = norm.channels;
  float* partial = sums + 2 * channels;
  for (Range level; level.end < norm.rows;) {
    const int64_t row = (norm.first_row + level.end) % norm.unit;
    const int64_t end = level.end + std::min(RoundUp(row + 1, kRowsALevel), norm.unit) - row;
    level = {level.end, std::min(end, norm.rows)};
    if (row % kRowsALevel == 0) Fill(0, 2 * channels, partial);
    ForEachStrip(channels, level, [&](auto tag, const Strip& strip) DDP_INLINED {
      auto a = hn::Zero(tag);
      auto b = hn::Zero(tag);
      add(tag, strip, a, b);
      float* own = partial + strip.channel;
      hn::StoreU(a + hn::LoadU(tag, own), tag, own);
      hn::StoreU(b + hn::LoadU(tag, own + channels), tag, own + channels);
    });
    if (level.end < end) break;  // The next call goes on with it.
    ForEachFloat(2 * channels, [=](auto tag, int64_t c) DDP_INLINED {
      hn::StoreU(hn::LoadU(tag, sums + c) + hn::LoadU(tag, partial + c), tag, sums + c);
    });
  }
}

void SumForBatchNorm(const BatchNorm& norm, Elements input, const float* pivot, float* sums) {
  Specialized(
      [&](Elements x) DDP_INLINED {
        SumColumns(norm, sums, [=](auto tag, const Strip& strip, auto& a, auto& b) DDP_INLINED {
          const auto origin = hn::LoadU(tag, pivot + strip.channel);
          strip.ForEach([&](int64_t at, int64_t ahead) DDP_INLINED {
            const auto distance = Stream(tag, x, at, ahead) - origin;
            a = a + distance;
            b = Fma(distance, distance, b);
          });
        });
      },
      input);
}

void ApplyBatchNorm(const BatchNorm& norm, Elements input, Elements output) {
  Specialized(
      [norm](Elements x, Elements y) DDP_INLINED {
        ForEachStrip(norm.channels, {0, norm.rows}, [=](auto tag, const Strip& strip) DDP_INLINED {
          const Channels own(tag, norm, strip.channel);
          strip.ForEach([&](int64_t at, int64_t ahead) DDP_INLINED {
            __builtin_prefetch((y + ahead).data, 1);
            Write(own.Result(Stream(tag, x, at, ahead) - own.mean), tag, y, at);
          });
        });
      },
      input, output);
}

void SumForBatchNormGradient(const BatchNorm& norm, Elements gradient, Elements input,
                             float* sums) {
  Specialized(
      [norm, sums](Elements dy, Elements x) DDP_INLINED {
        SumColumns(norm, sums, [=](auto tag, const Strip& strip, auto& a, auto& b) DDP_INLINED {
          const Channels own(tag, norm, strip.channel);
          strip.ForEach([&](int64_t at, int64_t ahead) DDP_INLINED {
            const auto distance = Stream(tag, x, at, ahead) - own.mean;
            const auto given = own.LetThrough(Stream(tag, dy, at, ahead), distance);
            a = a + given;
            b = Fma(given, distance, b);
          });
        });
      },
      gradient, input);
}

void ApplyBatchNormGradient(const BatchNorm& norm, Elements gradient, Elements input,
                            const float* trend, Elements output) {
  Specialized(
      [norm, trend](Elements dy, Elements x, Elements dx) DDP_INLINED {
        ForEachStrip(norm.channels, {0, norm.rows}, [=](auto tag, const Strip& strip) DDP_INLINED {
          const auto level = hn::LoadU(tag, trend + strip.channel);
          const auto slope = hn::LoadU(tag, trend + norm.channels + strip.channel);
          const Channels own(tag, norm, strip.channel);
          strip.ForEach([&](int64_t at, int64_t ahead) DDP_INLINED {
            const auto distance = Stream(tag, x, at, ahead) - own.mean;
            const auto given = own.LetThrough(Stream(tag, dy, at, ahead), distance);
            __builtin_prefetch((dx + ahead).data, 1);
            Write(NegFma(distance, slope, given - level) * own.gain, tag, dx, at);
          });
        });
      },
      gradient, input, output);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(SumForBatchNorm);
HWY_EXPORT(ApplyBatchNorm);
HWY_EXPORT(SumForBatchNormGradient);
HWY_EXPORT(ApplyBatchNormGradient);

void SumForBatchNorm(const BatchNorm& norm, Elements x, const float* pivot, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumForBatchNorm)(norm, x, pivot, sums);
}

void ApplyBatchNorm(const BatchNorm& norm, Elements x, Elements y) {
  HWY_DYNAMIC_DISPATCH(ApplyBatchNorm)(norm, x, y);
}

void SumForBatchNormGradient(const BatchNorm& norm, Elements dy, Elements x, float* sums) {
  HWY_DYNAMIC_DISPATCH(SumForBatchNormGradient)(norm, dy, x, sums);
}

void ApplyBatchNormGradient(const BatchNorm& norm, Elements dy, Elements x, const float* trend,
                            Elements dx) {
  HWY_DYNAMIC_DISPATCH(ApplyBatchNormGradient)(norm, dy, x, trend, dx);
}

}  // namespace ddp::engine::cpu
#endif
