#include "worker/engine/backend/cpu/kernels/row_winograd.h"

#include "worker/engine/backend/cpu/kernels/row_winograd_matrices.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/row_winograd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

namespace f45 = row_winograd;

// Rows of vectors, and their tiles as [point][row][tile].
struct Lines {
  int64_t pitch() const { return (count * tiles + 1) * kLanes; }

  int64_t count, width, tiles;
};

Lines InputsOf(const RowWinograd& conv) {
  return {conv.window.in_channels * conv.window.rows.padded(), conv.window.columns.padded(),
          conv.tiles};
}
Lines OutputsOf(const RowWinograd& conv) {
  return {conv.window.out_channels * conv.window.rows.out, conv.window.columns.out, conv.tiles};
}

template <const auto& kMatrix>
void ToPoints(Lines lines, const float* from, float* points) {
  constexpr int64_t kIn = kMatrix[0].size();
  const int64_t pitch = lines.pitch();
  for (int64_t row = 0; row < lines.count; ++row, from += lines.width * kLanes) {
    for (int64_t first = 0; first < lines.tiles * f45::kOutputs;
         first += f45::kOutputs, points += kLanes) {
      Vector line[kIn];
      DDP_UNROLL for (int64_t j = 0; j < kIn; ++j) line[j] =
          first + j < lines.width ? Load(from + (first + j) * kLanes) : Zeros();
      TransformLine<kMatrix>(line, [&](int64_t point, Vector value)
                                       DDP_INLINED { Store(value, points + point * pitch); });
    }
  }
}

// Calls write(value, place) for `rows` of the lines.
template <const auto& kMatrix, typename Write>
HWY_INLINE void FromPoints(Lines lines, Range rows, const float* points, float* to,
                           const Write& write) {
  const int64_t pitch = lines.pitch();
  points += rows.first * lines.tiles * kLanes;
  for (int64_t row = rows.first; row < rows.end; ++row) {
    for (int64_t first = 0; first < lines.tiles * f45::kOutputs;
         first += f45::kOutputs, points += kLanes) {
      Vector line[f45::kPoints];
      DDP_UNROLL for (int64_t point = 0; point < f45::kPoints; ++point) line[point] =
          Load(points + point * pitch);
      TransformLine<kMatrix>(line, [&](int64_t j, Vector value) DDP_INLINED {
        if (first + j < lines.width) write(value, to + (row * lines.width + first + j) * kLanes);
      });
    }
  }
}

void TransformWeights(const RowWinograd& conv, const float* weight, float* points) {
  for (int64_t first = 0; first < conv.filters; first += kLanes) {
    float turned[f45::kTaps][kLanes] = {};
    const int64_t count = std::min(kLanes, conv.filters - first);
    for (int64_t i = 0; i < count; ++i) {
      DDP_UNROLL for (int j = 0; j < f45::kTaps; ++j) turned[j][i] =
          weight[(first + i) * f45::kTaps + j];
    }
    Vector line[f45::kTaps];
    DDP_UNROLL for (int j = 0; j < f45::kTaps; ++j) line[j] = Load(turned[j]);
    TransformLine<f45::kFromWeights>(line, [&](int64_t point, Vector value) DDP_INLINED {
      Store(value, points + point * (conv.weight_points() / f45::kPoints) + first);
    });
  }
}

void RowsForward(const RowWinograd& conv, const float* x, const float* points, const float* bias,
                 bool relu, float* scratch, float* y) {
  const Lines in = InputsOf(conv);
  const Lines out = OutputsOf(conv);
  float* results = scratch + f45::kPoints * in.pitch();
  ToPoints<f45::kFromInput>(in, x, scratch);
  for (int64_t point = 0; point < f45::kPoints; ++point) {
    cpu::ConvForward(conv.at_a_point, scratch + point * in.pitch(),
                     points + point * (conv.weight_points() / f45::kPoints), nullptr, false,
                     results + point * out.pitch());
  }
  for (int64_t channel = 0; channel < conv.window.out_channels; ++channel) {
    const Vector shift = Splat(bias == nullptr ? 0 : bias[channel]);
    FromPoints<f45::kToOutput>(out, Piece({0, out.count}, conv.window.rows.out, channel), results,
                               y, [&](Vector sum, float* to) DDP_INLINED {
                                 Store(relu ? Relu(sum + shift) : sum + shift, to);
                               });
  }
}

void RowsInputGradient(const RowWinograd& conv, const float* dy, const float* points,
                       float* scratch, float* dx) {
  const Lines in = InputsOf(conv);
  const Lines out = OutputsOf(conv);
  float* given = scratch + f45::kPoints * in.pitch();
  ToPoints<f45::kFromGradient>(out, dy, given);
  for (int64_t point = 0; point < f45::kPoints; ++point) {
    cpu::ConvInputGradient(conv.at_a_point, given + point * out.pitch(),
                           points + point * (conv.weight_points() / f45::kPoints),
                           given + f45::kPoints * out.pitch(), scratch + point * in.pitch());
  }
  Fill(0, in.count * in.width * kLanes, dx);
  FromPoints<f45::kToInput>(in, {0, in.count}, scratch, dx,
                            [](Vector sum, float* to) DDP_INLINED { AddTo(sum, to); });
}

void RowsWeightGradient(const RowWinograd& conv, const float* x, const float* dy, bool starts,
                        float* scratch, float* points) {
  const Lines in = InputsOf(conv);
  const Lines out = OutputsOf(conv);
  float* given = scratch + f45::kPoints * in.pitch();
  ToPoints<f45::kFromInput>(in, x, scratch);
  ToPoints<f45::kFromGradient>(out, dy, given);
  for (int64_t point = 0; point < f45::kPoints; ++point) {
    cpu::ConvWeightGradient(conv.at_a_point, scratch + point * in.pitch(),
                            given + point * out.pitch(), starts,
                            points + point * (conv.weight_points() / f45::kPoints) * kLanes);
  }
}

void FinishWeightGradient(const RowWinograd& conv, const float* points, float* partial_sums) {
  const int64_t pitch = conv.weight_points() / f45::kPoints * kLanes;
  for (int64_t filter = 0; filter < conv.filters; ++filter) {
    Vector line[f45::kPoints];
    DDP_UNROLL for (int64_t point = 0; point < f45::kPoints; ++point) line[point] =
        Load(points + point * pitch + filter * kLanes);
    TransformLine<f45::kToWeights>(line, [&](int64_t j, Vector sum) DDP_INLINED {
      Store(sum, partial_sums + (filter * f45::kTaps + j) * kLanes);
    });
  }
  Copy(points + f45::kPointOfOne * pitch + conv.filters * kLanes, conv.window.out_channels * kLanes,
       partial_sums + conv.filters * f45::kTaps * kLanes);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {
namespace {

Window AtAPoint(Window window, int64_t tiles) {
  window.columns = {.in = tiles, .out = tiles};
  return window;
}

}  // namespace

HWY_EXPORT(TransformWeights);
HWY_EXPORT(RowsForward);
HWY_EXPORT(RowsInputGradient);
HWY_EXPORT(RowsWeightGradient);
HWY_EXPORT(FinishWeightGradient);

bool SuitsRowWinograd(const Window& window) {
  constexpr int64_t kFewestToRepay = 20;  // Multiplications that share a transformed value.
  constexpr int64_t kCachedVectors = 4096;
  const Axis& columns = window.columns;
  return !window.channels_last && columns.kernel == row_winograd::kTaps && columns.stride == 1 &&
         columns.dilation == 1 &&
         std::min(window.in_channels, window.out_channels) * window.rows.kernel >= kFewestToRepay &&
         4 * columns.out >= 3 * RoundUp(columns.out, row_winograd::kOutputs) &&
         window.out_channels * window.out_area() <= kCachedVectors;
}

RowWinograd::RowWinograd(const Window& whole)
    : window(whole),
      tiles(DivideUp(whole.columns.out, row_winograd::kOutputs)),
      at_a_point(AtAPoint(whole, tiles)),
      filters(whole.weights() / row_winograd::kTaps) {}

int64_t RowWinograd::weight_points() const {
  return row_winograd::kPoints * RoundUp(filters + window.out_channels, kWidestLanes);
}

int64_t RowWinograd::scratch_floats() const {
  const int64_t rows =
      window.in_channels * window.rows.padded() + window.out_channels * window.rows.out;
  return (row_winograd::kPoints * (rows * tiles + 2) + window.out_channels * kConvScratchVectors) *
         Lanes();
}

void TransformWeights(const RowWinograd& conv, const float* weight, float* points) {
  HWY_DYNAMIC_DISPATCH(TransformWeights)(conv, weight, points);
}

void ConvForward(const RowWinograd& conv, const float* x, const float* points, const float* bias,
                 bool relu, float* scratch, float* y) {
  HWY_DYNAMIC_DISPATCH(RowsForward)(conv, x, points, bias, relu, scratch, y);
}

void ConvInputGradient(const RowWinograd& conv, const float* dy, const float* points,
                       float* scratch, float* dx) {
  HWY_DYNAMIC_DISPATCH(RowsInputGradient)(conv, dy, points, scratch, dx);
}

void ConvWeightGradient(const RowWinograd& conv, const float* x, const float* dy, bool starts,
                        float* scratch, float* points) {
  HWY_DYNAMIC_DISPATCH(RowsWeightGradient)(conv, x, dy, starts, scratch, points);
}

void FinishWeightGradient(const RowWinograd& conv, const float* points, float* partial_sums) {
  HWY_DYNAMIC_DISPATCH(FinishWeightGradient)(conv, points, partial_sums);
}

}  // namespace ddp::engine::cpu
#endif
