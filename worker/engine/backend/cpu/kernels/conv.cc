#include "worker/engine/backend/cpu/kernels/conv.h"

#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/conv.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

void ConvForward(const LaneConv& conv, const float* x, const float* weight, const float* bias,
                 bool relu, float* y) {
  const int64_t depth = std::ssize(conv.taps);
  const int64_t positions = std::ssize(conv.origins);
  const int32_t* taps = conv.taps.data();
  ForEachMatrixTile(
      conv.out_channels, positions, [&]<int R, int C>(int64_t channel, int64_t position) HWY_ATTR {
        const float* sources[C];
        DDP_UNROLL for (int c = 0; c < C; ++c) sources[c] = x + conv.origins[position + c];
        const float* weights = weight + channel * depth;
        Tile<R, C> tile([&](int r, int) HWY_ATTR { return Splat(bias ? bias[channel + r] : 0); });
        for (int64_t k = 0; k < depth; ++k) {
          const int64_t tap = taps[k];
          tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(weights[r * depth + k]); },
                           [&](int c) HWY_ATTR { return Load(sources[c] + tap); });
        }
        float* out = y + (channel * positions + position) * kLanes;
        if (relu) tile.ForEach([](int, int, Vector& sum) HWY_ATTR { sum = Relu(sum); });
        tile.ForEach([&](int r, int c, Vector sum)
                         HWY_ATTR { Store(sum, out + (r * positions + c) * kLanes); });
      });
}

// Each output position scatters to the inputs that it read, so no padding is ever multiplied.
void ConvInputGradient(const LaneConv& conv, const float* dy, const float* weight, float* scratch,
                       float* dx) {
  static_assert(kConvScratchVectors == kTileColumns);
  const int64_t taps = std::ssize(conv.taps);
  const int64_t positions = std::ssize(conv.origins);
  const int64_t channels = conv.out_channels;
  std::fill_n(dx, conv.padded_floats, 0.0F);
  ForEachMatrixTile(taps, positions, [&]<int R, int C>(int64_t k, int64_t position) HWY_ATTR {
    if (k == 0) {
      // Channels often lie a power of two apart, where they would evict each other from the cache.
      for (int64_t channel = 0; channel < channels; ++channel) {
        std::copy_n(dy + (channel * positions + position) * kLanes, C * kLanes,
                    scratch + channel * C * kLanes);
      }
    }
    Tile<R, C> tile([](int, int) HWY_ATTR { return Zeros(); });
    for (int64_t channel = 0; channel < channels; ++channel) {
      tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(weight[channel * taps + k + r]); },
                       [&](int c) HWY_ATTR { return Load(scratch + (channel * C + c) * kLanes); });
    }
    float* targets[C];
    int64_t offsets[R];
    DDP_UNROLL for (int c = 0; c < C; ++c) targets[c] = dx + conv.origins[position + c];
    DDP_UNROLL for (int r = 0; r < R; ++r) offsets[r] = conv.taps[k + r];
    tile.ForEach([&](int r, int c, Vector sum) HWY_ATTR { AddTo(sum, targets[c] + offsets[r]); });
  });
}

void SumVectors(const float* vectors, int64_t count, bool fresh, float* total) {
  Vector sums[4] = {fresh ? Zeros() : Load(total), Zeros(), Zeros(), Zeros()};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    DDP_UNROLL for (int j = 0; j < 4; ++j) sums[j] =
        hn::Add(sums[j], Load(vectors + (i + j) * kLanes));
  }
  for (; i < count; ++i) sums[0] = hn::Add(sums[0], Load(vectors + i * kLanes));
  Store(hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3])), total);
}

void ConvWeightGradient(const LaneConv& conv, const float* x, const float* dy, bool starts,
                        float* partial_sums) {
  constexpr int kRows = TileRows(kTileColumns);
  // The widest tile's channels at this many positions still fit the first-level cache.
  constexpr int64_t kPositionsAtOnce = 64;
  const int64_t taps = std::ssize(conv.taps);
  const int64_t positions = std::ssize(conv.origins);
  const int64_t runs = DivideUp(positions, kPositionsAtOnce);
  for (int64_t index = 0; index < runs; ++index) {
    const Range run = EvenShare({0, positions}, runs, index);
    const int32_t* origins = conv.origins.data() + run.first;
    const int64_t length = run.size();
    const bool fresh = starts && index == 0;
    ForEachTile<kRows>(0, conv.out_channels, [&](auto rows, int64_t channel) HWY_ATTR {
      constexpr int R = decltype(rows)::value;
      const float* gradients = dy + (channel * positions + run.first) * kLanes;
      ForEachTile<kTileColumns>(0, taps, [&](auto columns, int64_t k) HWY_ATTR {
        constexpr int C = decltype(columns)::value;
        const float* sources[C];
        DDP_UNROLL for (int c = 0; c < C; ++c) sources[c] = x + conv.taps[k + c];
        float* out = partial_sums + (channel * taps + k) * kLanes;
        Tile<R, C> tile([](int, int) HWY_ATTR { return Zeros(); });
        for (int64_t p = 0; p < length; ++p) {
          const int64_t origin = origins[p];
          tile.MultiplyAdd([&](int r)
                               HWY_ATTR { return Load(gradients + (r * positions + p) * kLanes); },
                           [&](int c) HWY_ATTR { return Load(sources[c] + origin); });
        }
        tile.ForEach([&](int r, int c, Vector sum) HWY_ATTR {
          float* to = out + (r * taps + c) * kLanes;
          fresh ? Store(sum, to) : AddTo(sum, to);
        });
      });
      for (int r = 0; r < R; ++r) {
        SumVectors(gradients + r * positions * kLanes, length, fresh,
                   partial_sums + (conv.out_channels * taps + channel + r) * kLanes);
      }
    });
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(ConvForward);
HWY_EXPORT(ConvInputGradient);
HWY_EXPORT(ConvWeightGradient);

LaneConv::LaneConv(const Window& window) : out_channels(window.out_channels) {
  const Axis& rows = window.rows;
  const Axis& columns = window.columns;
  const int64_t lanes = Lanes();
  const auto at = [&](int64_t channel, int64_t row, int64_t column) {
    return static_cast<int32_t>(((channel * rows.padded() + row) * columns.padded() + column) *
                                lanes);
  };
  padded_floats = at(window.in_channels, 0, 0);
  for (int64_t p = 0; p < window.out_area(); ++p) {
    origins.push_back(at(0, p / columns.out * rows.stride, p % columns.out * columns.stride));
  }
  for (int64_t k = 0; k < window.in_channels * window.taps(); ++k) {
    taps.push_back(at(k / window.taps(), k / columns.kernel % rows.kernel * rows.dilation,
                      k % columns.kernel * columns.dilation));
  }
}

void ConvForward(const LaneConv& conv, const float* x, const float* weight, const float* bias,
                 bool relu, float* y) {
  HWY_DYNAMIC_DISPATCH(ConvForward)(conv, x, weight, bias, relu, y);
}

void ConvInputGradient(const LaneConv& conv, const float* dy, const float* weight, float* scratch,
                       float* dx) {
  HWY_DYNAMIC_DISPATCH(ConvInputGradient)(conv, dy, weight, scratch, dx);
}

void ConvWeightGradient(const LaneConv& conv, const float* x, const float* dy, bool starts,
                        float* partial_sums) {
  HWY_DYNAMIC_DISPATCH(ConvWeightGradient)(conv, x, dy, starts, partial_sums);
}

}  // namespace ddp::engine::cpu
#endif
