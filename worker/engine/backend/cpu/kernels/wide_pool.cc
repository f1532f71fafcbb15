#include "worker/engine/backend/cpu/kernels/wide_pool.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/wide_pool.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// The taps of a position that are not on padding.
Range TapsWithin(const Axis& axis, int64_t position) {
  const int64_t start = axis.Source(position, 0);
  return {DivideUp(std::max<int64_t>(-start, 0), axis.dilation),
          std::min(axis.kernel, DivideUp(axis.in - start, axis.dilation))};
}

// Calls body(output's place, for_each_tap) for each output pixel. for_each_tap(visit) calls
// visit(tap, input's place).
template <typename Body>
HWY_INLINE void ForEachWindow(const Window& window, const Body& body) {
  const Axis rows = window.rows;
  const Axis columns = window.columns;
  const int64_t channels = window.in_channels;
  for (int64_t line = 0; line < window.batch * rows.out; ++line) {
    const int64_t row = line % rows.out;
    const int64_t top = line / rows.out * rows.in;
    const Range down = TapsWithin(rows, row);
    for (int64_t column = 0; column < columns.out; ++column) {
      const Range across = TapsWithin(columns, column);
      body((line * columns.out + column) * channels, [&](const auto& visit) HWY_ATTR {
        for (int64_t a = down.first; a < down.end; ++a) {
          for (int64_t b = across.first; b < across.end; ++b) {
            visit(
                static_cast<float>(a * columns.kernel + b),
                ((top + rows.Source(row, a)) * columns.in + columns.Source(column, b)) * channels);
          }
        }
      });
    }
  }
}

void WideMaxPool(const Window& window, const float* x, bool relu, float* y, float* choice) {
  const int64_t channels = window.in_channels;
  ForEachWindow(window, [&](int64_t out, const auto& for_each_tap) HWY_ATTR {
    float* best = y + out;
    float* winner = choice + out;
    // A ReLU is a rival of 0 that wins ties.
    bool first = !relu;
    if (relu) Fill(0, channels, best), Fill(-1, channels, winner);
    for_each_tap([&](float tap, int64_t in) HWY_ATTR {
      if (std::exchange(first, false))
        return Copy(x + in, channels, best), Fill(tap, channels, winner);
      ForEachFloat(channels, [=](auto tag, int64_t c) HWY_ATTR {
        const auto value = hn::LoadU(tag, x + in + c);
        const auto so_far = hn::LoadU(tag, best + c);
        const auto wins = hn::Or(value > so_far, hn::IsNaN(value));
        hn::StoreU(hn::IfThenElse(wins, value, so_far), tag, best + c);
        hn::StoreU(hn::IfThenElse(wins, hn::Set(tag, tap), hn::LoadU(tag, winner + c)), tag,
                   winner + c);
      });
    });
  });
}

void WideMaxPoolGradient(const Window& window, const float* dy, const float* choice, float* dx) {
  const int64_t channels = window.in_channels;
  std::fill_n(dx, window.batch * window.in_area() * channels, 0.0F);
  ForEachWindow(window, [&](int64_t out, const auto& for_each_tap) HWY_ATTR {
    for_each_tap([&](float tap, int64_t in) HWY_ATTR {
      ForEachFloat(channels, [=](auto tag, int64_t c) HWY_ATTR {
        const auto won = hn::LoadU(tag, choice + out + c) == hn::Set(tag, tap);
        hn::StoreU(
            hn::LoadU(tag, dx + in + c) + hn::IfThenElseZero(won, hn::LoadU(tag, dy + out + c)),
            tag, dx + in + c);
      });
    });
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(WideMaxPool);
HWY_EXPORT(WideMaxPoolGradient);

void WideMaxPool(const Window& window, const float* x, bool relu, float* y, float* choice) {
  HWY_DYNAMIC_DISPATCH(WideMaxPool)(window, x, relu, y, choice);
}

void WideMaxPoolGradient(const Window& window, const float* dy, const float* choice, float* dx) {
  HWY_DYNAMIC_DISPATCH(WideMaxPoolGradient)(window, dy, choice, dx);
}

}  // namespace ddp::engine::cpu
#endif
