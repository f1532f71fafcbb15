#include "worker/engine/backend/cpu/conv_turns.h"

#include <numeric>

#include "worker/engine/backend/cpu/kernels/batch_norm.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
namespace {

int64_t FloatsASample(const Window& window) {
  return std::max(window.in_channels * window.in_area(), window.out_channels * window.out_area());
}

// As few as stay in cache, and still repay a pass over the weights.
int64_t SamplesATurn(const Window& window) {
  constexpr int64_t kCachedFloats = 32 * int64_t{1024};
  constexpr int64_t kCachedWeights = 64 * int64_t{1024};
  const int64_t rows_to_repay =
      window.taps() == 1 && window.weights() <= kCachedWeights ? 192 : 768;
  int64_t width = std::max(kCachedFloats / FloatsASample(window),
                           IsDepthwise(window) ? 1 : DivideUp(rows_to_repay, window.out_area()));
  while (width < window.batch && window.batch % width != 0) ++width;
  return std::min(width, window.batch);
}

// Of the output.
int64_t RowsABand(const Window& window) {
  constexpr int64_t kBandFloats = 48 * int64_t{1024};
  constexpr int64_t kPixelsToRepay = 256;
  const int64_t all = window.rows.out;
  // Neighbouring bands both stage the rows at their border.
  const int64_t least = IsDepthwise(window) ? 2 * window.rows.reach() / window.rows.stride
                                            : DivideUp(kPixelsToRepay, window.columns.out);
  const int64_t bands =
      std::clamp<int64_t>(FloatsASample(window) / kBandFloats, 1,
                          std::max<int64_t>(all / std::max<int64_t>(least, 1), 1));
  const int64_t pixels = std::gcd(window.columns.out, window.columns.in * window.rows.stride);
  return RoundUp(DivideUp(all, bands), kBatchNormRows / std::gcd(kBatchNormRows, pixels));
}

// The rows that a band reads and writes, as ConvTurns names them.
struct Band {
  Band(const Axis& axis, Range rows) : outputs(rows) {
    const auto within = [](int64_t size, int64_t first, int64_t end) {
      return Range{std::clamp<int64_t>(first, 0, size), std::clamp<int64_t>(end, 0, size)};
    };
    inputs =
        within(axis.in, axis.Source(rows.first, 0), axis.Source(rows.end - 1, 0) + axis.reach());
    input_gradients = within(axis.in, rows.first * axis.stride,
                             rows.end == axis.out ? axis.in : rows.end * axis.stride);
    const int64_t above = input_gradients.first + axis.pad_before - (axis.reach() - 1);
    const int64_t below = input_gradients.end + axis.pad_before;
    output_gradients = within(axis.out, std::min(rows.first, DivideUp(above, axis.stride)),
                              std::max(rows.end, DivideUp(below, axis.stride)));
  }

  Range outputs, inputs, input_gradients, output_gradients;
};

Window Between(Window window, Range inputs, Range outputs) {
  Axis& axis = window.rows;
  axis.pad_before += inputs.first - outputs.first * axis.stride;
  axis.in = inputs.size();
  axis.out = outputs.size();
  return window;
}

}  // namespace

ConvTurns::ConvTurns(int64_t samples, const Window& whole, bool may_band) : window(whole) {
  const bool by_sample = whole.batch == samples;
  if (by_sample) window.batch = SamplesATurn(whole);
  inputs = outputs = output_gradients = input_gradients = {by_sample ? window.batch : samples};

  const Range all = {0, window.rows.out};
  const int64_t rows = may_band && by_sample && window.batch == 1 ? RowsABand(window) : all.end;
  std::vector<Band> bands;
  for (int64_t index = 0; index * rows < all.end; ++index)
    bands.emplace_back(window.rows, Piece(all, rows, index));
  const auto sees_only_padding = [](const Band& band) {
    return band.inputs.empty() || band.input_gradients.empty();
  };
  if (bands.size() == 1 || std::ranges::any_of(bands, sees_only_padding)) {
    forward = backward = {window};
    return;
  }
  const auto add = [](Turns& turns, Range part, int64_t floats) {
    turns.bands.push_back({part.first * floats, part.end * floats});
  };
  const int64_t in_row = window.columns.in * window.in_channels;
  const int64_t out_row = window.columns.out * window.out_channels;
  for (const Band& band : bands) {
    add(inputs, band.inputs, in_row);
    add(outputs, band.outputs, out_row);
    add(output_gradients, band.output_gradients, out_row);
    add(input_gradients, band.input_gradients, in_row);
    forward.push_back(Between(window, band.inputs, band.outputs));
    backward.push_back(Between(window, band.input_gradients, band.output_gradients));
  }
}

}  // namespace ddp::engine::cpu
