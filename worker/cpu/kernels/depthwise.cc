#include "worker/cpu/kernels/depthwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/cpu/kernels/depthwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

// With several channels, each run is one tap.
void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* scratch, float* out) {
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t tap = 0; tap < patches.columns; ++tap)
      scratch[tap * channels + c] = weights[c * patches.columns + tap];
  }
  for (const Patches::Region& region : patches.regions) {
    ForEachTile<4>(0, std::ssize(region.sources), [&](auto rows, int64_t first) HWY_ATTR {
      constexpr int R = decltype(rows)::value;
      const float* from[R];
      float* to[R];
      DDP_UNROLL for (int r = 0; r < R; ++r) from[r] = input + region.sources[first + r],
                                             to[r] = out + region.targets[first + r];
      ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR {
        hn::Vec<decltype(tag)> sums[R];
        DDP_UNROLL for (auto& sum : sums) sum =
            ending.bias == nullptr ? hn::Zero(tag) : hn::LoadU(tag, ending.bias + c);
        for (const Patches::Run& run : region.runs) {
          const auto weight = hn::LoadU(tag, scratch + run.column * channels + c);
          const int64_t at = run.offset + c;
          DDP_UNROLL for (int r = 0; r < R; ++r) sums[r] =
              hn::MulAdd(weight, hn::LoadU(tag, from[r] + at), sums[r]);
        }
        DDP_UNROLL for (int r = 0; r < R; ++r)
            hn::StoreU(ending.relu ? Rectify(sums[r]) : sums[r], tag, to[r] + c);
      });
    });
  }
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, float* scratch, float* out) {
  Fill(0, patches.columns * channels, scratch);
  for (const Patches::Region& region : patches.regions) {
    ForEachTile<6>(0, std::ssize(region.sources), [&](auto rows, int64_t first) HWY_ATTR {
      constexpr int R = decltype(rows)::value;
      const float* from[R];
      DDP_UNROLL for (int r = 0; r < R; ++r) from[r] = input + region.sources[first + r];
      ForEachFloat(channels, [&](auto tag, int64_t c) HWY_ATTR {
        hn::Vec<decltype(tag)> others[R];
        DDP_UNROLL for (int r = 0; r < R; ++r) others[r] =
            hn::LoadU(tag, other + region.targets[first + r] + c);
        for (const Patches::Run& run : region.runs) {
          const int64_t at = run.offset + c;
          auto sum = hn::Zero(tag);
          DDP_UNROLL for (int r = 0; r < R; ++r) sum =
              hn::MulAdd(others[r], hn::LoadU(tag, from[r] + at), sum);
          float* total = scratch + run.column * channels + c;
          hn::StoreU(hn::LoadU(tag, total) + sum, tag, total);
        }
      });
    });
  }
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t tap = 0; tap < patches.columns; ++tap)
      out[c * patches.columns + tap] = scratch[tap * channels + c];
  }
}

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::cpu {

HWY_EXPORT(MultiplyDepthwise);
HWY_EXPORT(CorrelateDepthwise);

void MultiplyDepthwise(const Patches& patches, const float* input, int64_t channels,
                       const float* weights, Ending ending, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyDepthwise)(patches, input, channels, weights, ending, scratch, out);
}

void CorrelateDepthwise(const Patches& patches, const float* input, const float* other,
                        int64_t channels, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(CorrelateDepthwise)(patches, input, other, channels, scratch, out);
}

}  // namespace ddp::cpu
#endif
