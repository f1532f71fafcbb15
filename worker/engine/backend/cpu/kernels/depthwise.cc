#include "worker/engine/backend/cpu/kernels/depthwise.h"

#include "worker/engine/backend/cpu/kernels/lookahead.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/depthwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// So many taps' weights, or their sums, stay in registers.
constexpr int kMaxTaps = 9;

// Calls body(tag, channel, rows, taps, runs) over blocks of a region's rows, with the count of
// `runs` as a type. With several channels, each run is one tap.
template <typename Body>
HWY_INLINE void ForEachBlock(const Patches::Region& region, int64_t channels, const Body& body) {
  const Range all = {0, std::ssize(region.sources)};
  constexpr int64_t kRowsAtOnce = 128;
  for (int64_t index = 0; index * kRowsAtOnce < all.end; ++index) {
    ForEachTile<kMaxTaps>(0, std::ssize(region.runs), [&](auto taps, int64_t first) DDP_INLINED {
      ForEachFloat(channels, [&](auto tag, int64_t c) DDP_INLINED {
        body(tag, c, Piece(all, kRowsAtOnce, index), taps, region.runs.data() + first);
      });
    });
  }
}

void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* out) {
  for (const Patches::Region& region : patches.regions) {
    const int32_t* sources = region.sources.data();
    const int32_t* targets = region.targets.data();
    for (size_t row = 0; region.runs.empty() && row < region.targets.size(); ++row) {
      ForEachFloat(channels, [&](auto tag, int64_t c) DDP_INLINED {
        const auto bias = LoadOr(tag, ending.bias, c, 0);
        hn::StoreU(ending.relu ? Relu(bias) : bias, tag, out + targets[row] + c);
      });
    }
    ForEachBlock(
        region, channels,
        [&](auto tag, int64_t c, Range rows, auto taps, const Patches::Run* runs) DDP_INLINED {
          constexpr int T = decltype(taps)::value;
          hn::Vec<decltype(tag)> held[T];
          const float* from[T];
          DDP_UNROLL for (int t = 0; t < T; ++t) {
            held[t] = hn::LoadU(tag, weights + runs[t].column * channels + c);
            from[t] = input + runs[t].offset + c;
          }
          const auto bias = LoadOr(tag, ending.bias, c, 0);
          const bool adds = runs != region.runs.data();
          const bool relu = ending.relu && runs + T == region.runs.data() + region.runs.size();
          float* to = out + c;
          Lookahead::Cursor ahead = Lookahead::OfThisThread().Take(rows.size());
          for (int64_t row = rows.first; row < rows.end; ++row) {
            const int64_t at = sources[row];
            auto even = adds ? hn::LoadU(tag, to + targets[row]) : bias;
            auto odd = hn::Zero(tag);
            ahead.Fetch();
            DDP_UNROLL for (int t = 0; t < T; ++t) {
              auto& sum = t % 2 == 0 ? even : odd;
              sum = Fma(held[t], hn::LoadU(tag, from[t] + at), sum);
            }
            hn::StoreU(relu ? Relu(even + odd) : even + odd, tag, to + targets[row]);
          }
        });
  }
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, float* totals) {
  for (const Patches::Region& region : patches.regions) {
    const int32_t* sources = region.sources.data();
    const int32_t* targets = region.targets.data();
    ForEachBlock(region, channels,
                 [&](auto tag, int64_t c, Range rows, auto taps, const Patches::Run* runs)
                     DDP_INLINED {
                       constexpr int T = decltype(taps)::value;
                       hn::Vec<decltype(tag)> sums[T];
                       const float* from[T];
                       DDP_UNROLL for (int t = 0; t < T; ++t) sums[t] = hn::Zero(tag),
                                                              from[t] = input + runs[t].offset + c;
                       Lookahead::Cursor ahead = Lookahead::OfThisThread().Take(rows.size());
                       for (int64_t row = rows.first; row < rows.end; ++row) {
                         const int64_t at = sources[row];
                         const auto factor = hn::LoadU(tag, other + targets[row] + c);
                         ahead.Fetch();
                         DDP_UNROLL for (int t = 0; t < T; ++t) sums[t] =
                             Fma(factor, hn::LoadU(tag, from[t] + at), sums[t]);
                       }
                       DDP_UNROLL for (int t = 0; t < T; ++t) {
                         float* total = totals + runs[t].column * channels + c;
                         hn::StoreU(hn::LoadU(tag, total) + sums[t], tag, total);
                       }
                     });
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(MultiplyDepthwise);
HWY_EXPORT(CorrelateDepthwise);

void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyDepthwise)(patches, input, channels, weights, ending, out);
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, float* totals) {
  HWY_DYNAMIC_DISPATCH(CorrelateDepthwise)(patches, input, other, channels, totals);
}

}  // namespace ddp::engine::cpu
#endif
