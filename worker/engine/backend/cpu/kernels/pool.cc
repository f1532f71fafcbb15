#include "worker/engine/backend/cpu/kernels/pool.h"

#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/pool.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// Calls body(taps), with a constant for the usual 2x2 so that the loop over taps unrolls.
template <typename Body>
HWY_INLINE void WithTaps(const LanePool& pool, const Body& body) {
  const int64_t taps = pool.window.taps();
  taps == 4 ? body(std::integral_constant<int64_t, 4>()) : body(taps);
}

void MaxPoolForward(const LanePool& pool, const float* x, bool relu, float* y, float* choice) {
  const int64_t positions = pool.window.out_area();
  const int64_t channel_floats = pool.window.in_area() * kLanes;
  WithTaps(pool, [&](auto tap_count) HWY_ATTR {
    const int64_t taps = tap_count;
    for (int64_t channel = 0; channel < pool.window.in_channels; ++channel) {
      const float* plane = x + channel * channel_floats;
      const int32_t* sources = pool.sources.data();
      float* out = y + channel * positions * kLanes;
      float* winners = choice + channel * positions * kLanes;
      for (int64_t p = 0; p < positions; ++p, sources += taps) {
        Vector best = Load(plane + sources[0]);
        Vector winner = Zeros();
        Vector number = Zeros();
        _Pragma("GCC unroll 4") for (int64_t tap = 1; tap < taps; ++tap) {
          number = hn::Add(number, Splat(1));
          const Vector value = Load(plane + sources[tap]);
          const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
          best = hn::IfThenElse(wins, value, best);
          winner = hn::IfThenElse(wins, number, winner);
        }
        if (relu) {
          winner = hn::IfThenElse(hn::Le(best, Zeros()), Splat(-1), winner);
          best = Relu(best);
        }
        Store(best, out + p * kLanes);
        Store(winner, winners + p * kLanes);
      }
    }
  });
}

void MaxPoolGradient(const LanePool& pool, const float* dy, const float* choice, float* dx) {
  const int64_t positions = pool.window.out_area();
  const int64_t channel_floats = pool.window.in_area() * kLanes;
  const bool tiles_input = pool.tiles_input;
  WithTaps(pool, [&](auto tap_count) HWY_ATTR {
    const int64_t taps = tap_count;
    for (int64_t channel = 0; channel < pool.window.in_channels; ++channel) {
      float* plane = dx + channel * channel_floats;
      if (!tiles_input) std::fill_n(plane, channel_floats, 0.0F);
      const int32_t* sources = pool.sources.data();
      for (int64_t p = 0; p < positions; ++p, sources += taps) {
        const Vector gradient = Load(dy + (channel * positions + p) * kLanes);
        const Vector winner = Load(choice + (channel * positions + p) * kLanes);
        Vector number = Zeros();
        _Pragma("GCC unroll 4") for (int64_t tap = 0; tap < taps; ++tap) {
          const Vector share = hn::IfThenElseZero(hn::Eq(winner, number), gradient);
          tiles_input ? Store(share, plane + sources[tap]) : AddTo(share, plane + sources[tap]);
          number = hn::Add(number, Splat(1));
        }
      }
    }
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

namespace {

HWY_EXPORT(MaxPoolForward);
HWY_EXPORT(MaxPoolGradient);

// The input position under `tap` or, if that is padding, under the nearest tap that is not.
int64_t NearestSource(const Axis& axis, int64_t position, int64_t tap) {
  while (axis.Source(position, tap) < 0) ++tap;
  while (axis.Source(position, tap) >= axis.in) --tap;
  return axis.Source(position, tap);
}

bool Tiles(const Axis& axis) {
  return axis.stride == axis.kernel && axis.dilation == 1 && axis.pad_before == 0 &&
         axis.out * axis.kernel == axis.in;
}

}  // namespace

LanePool::LanePool(const Window& geometry)
    : window(geometry), tiles_input(Tiles(geometry.rows) && Tiles(geometry.columns)) {
  const Axis& columns = window.columns;
  const int64_t lanes = Lanes();
  for (int64_t p = 0; p < window.out_area(); ++p) {
    for (int64_t tap = 0; tap < window.taps(); ++tap) {
      const int64_t row = NearestSource(window.rows, p / columns.out, tap / columns.kernel);
      const int64_t column = NearestSource(columns, p % columns.out, tap % columns.kernel);
      sources.push_back(static_cast<int32_t>((row * columns.in + column) * lanes));
    }
  }
}

void MaxPoolForward(const LanePool& pool, const float* x, bool relu, float* y, float* choice) {
  HWY_DYNAMIC_DISPATCH(MaxPoolForward)(pool, x, relu, y, choice);
}

void MaxPoolGradient(const LanePool& pool, const float* dy, const float* choice, float* dx) {
  HWY_DYNAMIC_DISPATCH(MaxPoolGradient)(pool, dy, choice, dx);
}

}  // namespace ddp::engine::cpu
#endif
