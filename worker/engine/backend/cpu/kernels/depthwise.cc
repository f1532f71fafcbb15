#include "worker/engine/backend/cpu/kernels/depthwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/depthwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// So many taps' weights, or their sums, stay in registers.
constexpr int kMaxTaps = 9;

// Calls body(tag, channel, rows, taps, runs) over blocks of a region's rows that fit the
// first-level cache, with the count of `runs` as a type. With several channels, each run is one
// tap.
template <typename Body>
HWY_INLINE void ForEachBlock(const Patches::Region& region, int64_t channels, const Body& body) {
  const Range all = {0, std::ssize(region.sources)};
  const int64_t block = std::max<int64_t>(1024 / channels, 8);
  for (int64_t index = 0; index * block < all.end; ++index) {
    ForEachTile<kMaxTaps>(0, std::ssize(region.runs), [&](auto taps, int64_t first) HWY_ATTR {
      ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR {
        body(tag, c, Piece(all, block, index), taps, region.runs.data() + first);
      });
    });
  }
}

void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* scratch, float* out) {
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t tap = 0; tap < patches.columns; ++tap)
      scratch[tap * channels + c] = weights[c * patches.columns + tap];
  }
  for (const Patches::Region& region : patches.regions) {
    const int32_t* sources = region.sources.data();
    const int32_t* targets = region.targets.data();
    for (size_t row = 0; region.runs.empty() && row < region.targets.size(); ++row) {
      ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR {
        const auto bias = LoadOr(tag, ending.bias, c, 0);
        hn::StoreU(ending.relu ? Relu(bias) : bias, tag, out + targets[row] + c);
      });
    }
    ForEachBlock(
        region, channels,
        [&](auto tag, int64_t c, Range rows, auto taps, const Patches::Run* runs) HWY_ATTR {
          constexpr int T = decltype(taps)::value;
          hn::Vec<decltype(tag)> held[T];
          const float* from[T];
          DDP_UNROLL for (int t = 0; t < T; ++t) {
            held[t] = hn::LoadU(tag, scratch + runs[t].column * channels + c);
            from[t] = input + runs[t].offset + c;
          }
          const auto bias = LoadOr(tag, ending.bias, c, 0);
          const bool adds = runs != region.runs.data();
          const bool relu = ending.relu && runs + T == region.runs.data() + region.runs.size();
          float* to = out + c;
          for (int64_t row = rows.first; row < rows.end; ++row) {
            const int64_t at = sources[row];
            auto even = adds ? hn::LoadU(tag, to + targets[row]) : bias;
            auto odd = hn::Zero(tag);
            __builtin_prefetch(from[T - 1] + at + kAhead);
            DDP_UNROLL for (int t = 0; t < T; ++t) {
              auto& sum = t % 2 == 0 ? even : odd;
              sum = Fma(held[t], hn::LoadU(tag, from[t] + at), sum);
            }
            hn::StoreU(relu ? Relu(even + odd) : even + odd, tag, to + targets[row]);
            __builtin_prefetch(to + targets[row] + kAhead, 1);
          }
        });
  }
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, bool adds, float* scratch, float* out) {
  Fill(0, patches.columns * channels, scratch);
  for (const Patches::Region& region : patches.regions) {
    const int32_t* sources = region.sources.data();
    const int32_t* targets = region.targets.data();
    ForEachBlock(region, channels,
                 [&](auto tag, int64_t c, Range rows, auto taps, const Patches::Run* runs)
                     HWY_ATTR {
                       constexpr int T = decltype(taps)::value;
                       hn::Vec<decltype(tag)> sums[T];
                       const float* from[T];
                       DDP_UNROLL for (int t = 0; t < T; ++t) sums[t] = hn::Zero(tag),
                                                              from[t] = input + runs[t].offset + c;
                       for (int64_t row = rows.first; row < rows.end; ++row) {
                         const int64_t at = sources[row];
                         const auto factor = hn::LoadU(tag, other + targets[row] + c);
                         __builtin_prefetch(from[T - 1] + at + kAhead);
                         __builtin_prefetch(other + targets[row] + c + kAhead);
                         DDP_UNROLL for (int t = 0; t < T; ++t) sums[t] =
                             Fma(factor, hn::LoadU(tag, from[t] + at), sums[t]);
                       }
                       DDP_UNROLL for (int t = 0; t < T; ++t) {
                         float* total = scratch + runs[t].column * channels + c;
                         hn::StoreU(hn::LoadU(tag, total) + sums[t], tag, total);
                       }
                     });
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t tap = 0; tap < patches.columns; ++tap, ++out)
      *out = (adds ? *out : 0) + scratch[tap * channels + c];
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(MultiplyDepthwise);
HWY_EXPORT(CorrelateDepthwise);

void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyDepthwise)(patches, input, channels, weights, ending, scratch, out);
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, bool adds, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(CorrelateDepthwise)(patches, input, other, channels, adds, scratch, out);
}

}  // namespace ddp::engine::cpu
#endif
