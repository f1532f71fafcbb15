#include "worker/engine/backend/cpu/kernels/winograd.h"

#include "worker/engine/backend/cpu/kernels/winograd_tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/winograd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"
#include "worker/engine/backend/cpu/kernels/winograd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

using winograd::kPoints;
using winograd::kSide;
using winograd::kTaps;
using winograd::Tiles;

// M X transpose(M), where read(i, j) gives X and write(i, j, value) takes the result.
template <const auto& kMatrix, typename Read, typename Write>
HWY_INLINE void Transform(const Read& read, const Write& write) {
  constexpr int64_t kIn = kMatrix[0].size();
  constexpr int64_t kOut = kMatrix.size();
  Vector half[kOut][kIn];
  for (int64_t i = 0; i < kIn; ++i) {
    Vector line[kIn];
    DDP_UNROLL for (int64_t j = 0; j < kIn; ++j) line[j] = read(i, j);
    TransformLine<kMatrix>(line, [&](int64_t j, Vector value) HWY_ATTR { half[j][i] = value; });
  }
  for (int64_t j = 0; j < kOut; ++j)
    TransformLine<kMatrix>(half[j], [&](int64_t i, Vector value) HWY_ATTR { write(i, j, value); });
}

// A matrix for each point, in panels of kPanel columns or in plain rows.
struct Planes {
  static Planes InPanels(const float* memory, int64_t rows, int64_t columns) {
    return {const_cast<float*>(memory), winograd::PlaneFloats(rows, columns), kPanel,
            rows * kPanel};
  }
  static Planes InRows(float* memory, int64_t rows, int64_t columns) {
    return {memory, winograd::PlaneFloats(rows, columns), columns + 16, kPanel};
  }

  float* At(int64_t row, int64_t column) const {
    return data + row * row_pitch + column / kPanel * panel_pitch + column % kPanel;
  }
  float* end() const { return data + kPoints * pitch; }

  float* data;
  int64_t pitch;
  int64_t row_pitch;
  int64_t panel_pitch;
};

template <const auto& kMatrix, typename Read>
HWY_INLINE void ToPoints(const Planes& planes, int64_t row, int64_t column, const Read& read) {
  Transform<kMatrix>(
      read, [to = planes.At(row, column), pitch = planes.pitch](int64_t i, int64_t j, Vector value)
                HWY_ATTR { Store(value, to + (i * kSide + j) * pitch); });
}

template <const auto& kMatrix, typename Write>
HWY_INLINE void FromPoints(const Planes& planes, int64_t row, int64_t column, const Write& write) {
  Transform<kMatrix>([from = planes.At(row, column), pitch = planes.pitch](int64_t i, int64_t j)
                         HWY_ATTR { return Load(from + (i * kSide + j) * pitch); },
                     write);
}

// A row of the planes for each tile of the block.
template <const auto& kMatrix, typename PixelsOf>
HWY_INLINE void TilesToPoints(Range block, int64_t channels, const Planes& planes,
                              const PixelsOf& pixels_of) {
  for (int64_t tile = 0; tile < block.size(); ++tile) {
    const auto pixels = pixels_of(block.first + tile);
    for (int64_t c = 0; c < channels; c += kLanes)
      ToPoints<kMatrix>(planes, tile, c,
                        [&](int64_t i, int64_t j) HWY_ATTR { return Load(pixels[i][j] + c); });
  }
}

void InputToPoints(const Window& window, Range block, const float* x, const float* zeros,
                   const Planes& planes) {
  const Tiles tiles(window);
  TilesToPoints<winograd::kFromInput>(block, window.in_channels, planes,
                                      [&](int64_t tile) { return tiles.Inputs(tile, x, zeros); });
}

// left[row * row_step + k * depth_step] times a panel.
struct Gemm {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  int64_t row_step;
  int64_t depth_step;
  bool adds;
};

template <int R, int V>
HWY_NOINLINE void MultiplyPanel(const Gemm& product, const float* left, const float* panel,
                                const float* ahead, float* out) {
  const int64_t row_step = product.row_step;
  const int64_t depth_step = product.depth_step;
  Tile<R, V> tile([](int, int) HWY_ATTR { return Zeros(); });
  for (int64_t at = 0; at < R * kPanel; at += 16) __builtin_prefetch(out + at, 1);
  _Pragma("GCC unroll 2") for (const float* end = panel + product.depth * kPanel; panel < end;
                               panel += kPanel, left += depth_step, ahead += kLanes) {
    __builtin_prefetch(ahead, 0, 2);
    tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(left[r * row_step]); },
                     [&](int v) HWY_ATTR { return Load(panel + v * kLanes); });
  }
  if (product.adds) {
    tile.ForEach([&](int r, int v, Vector& sum)
                     HWY_ATTR { sum = sum + Load(out + r * kPanel + v * kLanes); });
  }
  tile.ForEach([&](int r, int v, Vector sum)
                   HWY_ATTR { Store(sum, out + r * kPanel + v * kLanes); });
}

void MultiplyPlanes(const Gemm& product, const Planes& left, const Planes& right,
                    const Planes& out) {
  for (int64_t point = 0; point < kPoints; ++point) {
    for (int64_t column = 0; column < product.columns; column += kPanel) {
      const float* panel = right.At(0, column) + point * right.pitch;
      const float* next = column + kPanel < product.columns
                              ? panel + right.panel_pitch
                              : right.data + (point + 1) * right.pitch;
      ForEachTile<kWideVectors>(
          0, std::min(kPanel, product.columns - column) / kLanes,
          [&](auto vectors, int64_t) HWY_ATTR {
            ForEachTile<kWideRows>(0, product.rows, [&](auto rows, int64_t row) HWY_ATTR {
              // The first few tiles each ask for a part of the next panel.
              const int64_t part = std::min<int64_t>(row / kWideRows, kWideVectors - 1);
              MultiplyPanel<decltype(rows)::value, decltype(vectors)::value>(
                  product, left.data + point * left.pitch + row * product.row_step, panel,
                  next + part * product.depth * kLanes, out.At(row, column) + point * out.pitch);
            });
          });
    }
  }
}

void WeightsToPoints(const Window& window, bool reversed, const float* weights, float* points) {
  constexpr int64_t kArea = int64_t{kTaps} * kTaps;
  constexpr int64_t kRun = 16;
  const int64_t ins = window.in_channels;
  const int64_t outs = window.out_channels;
  const Planes planes = Planes::InPanels(points, ins, outs);
  for (int64_t in = 0; reversed && in < ins; ++in) {
    for (int64_t out = 0; out < outs; out += kLanes) {
      ToPoints<winograd::kFromWeights>(planes, in, out, [&](int64_t i, int64_t j) HWY_ATTR {
        return Load(weights + (in * kArea + kArea - 1 - i * kTaps - j) * outs + out);
      });
    }
  }
  for (int64_t out = 0; !reversed && out < outs; out += kLanes) {
    for (int64_t first = 0; first < ins; first += kRun) {
      float turned[kRun][kArea][kLanes];  // The output channels belong in the lanes.
      for (int64_t row = 0; row < kLanes * kArea; ++row) {
        DDP_UNROLL for (int64_t in = 0; in < kRun; ++in) turned[in][row % kArea][row / kArea] =
            weights[(out * kArea + row) * ins + first + in];
      }
      for (int64_t in = 0; in < kRun; ++in) {
        ToPoints<winograd::kFromWeights>(planes, first + in, out,
                                         [&](int64_t i, int64_t j)
                                             HWY_ATTR { return Load(turned[in][i * kTaps + j]); });
      }
    }
  }
}

void MultiplyWinograd(const Window& window, const float* x, const float* points, Ending ending,
                      float* scratch, float* y) {
  const Tiles tiles(window);
  const int64_t ins = window.in_channels;
  const int64_t outs = window.out_channels;
  const Planes inputs = Planes::InRows(scratch, tiles.largest_block(), ins);
  const Planes results = Planes::InPanels(inputs.end(), tiles.largest_block(), outs);
  float* zeros = results.end();
  Fill(0, ins, zeros);
  for (int64_t index = 0; index < tiles.blocks(); ++index) {
    const Range block = tiles.Block(index);
    InputToPoints(window, block, x, zeros, inputs);
    MultiplyPlanes({block.size(), ins, outs, inputs.row_pitch, 1, false}, inputs,
                   Planes::InPanels(points, ins, outs), results);
    for (int64_t tile = 0; tile < block.size(); ++tile) {
      const auto pixels = tiles.Outputs(block.first + tile, y, zeros + ins);
      for (int64_t c = 0; c < outs; c += kLanes) {
        const Vector bias = LoadOr(Floats(), ending.bias, c, 0);
        FromPoints<winograd::kToOutput>(
            results, tile, c, [&](int64_t i, int64_t j, Vector sum) HWY_ATTR {
              Store(ending.relu ? Relu(sum + bias) : sum + bias, pixels[i][j] + c);
            });
      }
    }
  }
}

void CorrelateWinograd(const Window& window, const float* x, const float* dy, bool adds,
                       float* scratch, float* points) {
  const Tiles tiles(window);
  const int64_t ins = window.in_channels;
  const int64_t outs = window.out_channels;
  const Planes inputs = Planes::InPanels(scratch, tiles.largest_block(), ins);
  const Planes gradients = Planes::InRows(inputs.end(), tiles.largest_block(), outs);
  const float* zeros = gradients.end();
  Fill(0, std::max(ins, outs), gradients.end());
  for (int64_t index = 0; index < tiles.blocks(); ++index) {
    const Range block = tiles.Block(index);
    InputToPoints(window, block, x, zeros, inputs);
    TilesToPoints<winograd::kFromGradient>(
        block, outs, gradients, [&](int64_t tile) { return tiles.Outputs(tile, dy, zeros); });
    MultiplyPlanes({outs, block.size(), ins, 1, gradients.row_pitch, adds || index > 0}, gradients,
                   inputs, Planes::InPanels(points, outs, ins));
  }
}

void PointsToGradient(const Window& window, const float* points, Siblings siblings, float* dw) {
  const int64_t ins = window.in_channels;
  const Planes planes = Planes::InPanels(points, window.out_channels, ins);
  for (int64_t out = 0; out < window.out_channels; ++out) {
    for (int64_t in = 0; in < ins; in += kLanes) {
      FromPoints<winograd::kToWeights>(
          planes, out, in, [&](int64_t i, int64_t j, Vector sum) HWY_ATTR {
            StoreSum(sum, Floats(), dw + ((out * kTaps + i) * kTaps + j) * ins + in, siblings);
          });
    }
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(WeightsToPoints);
HWY_EXPORT(MultiplyWinograd);
HWY_EXPORT(CorrelateWinograd);
HWY_EXPORT(PointsToGradient);

bool SuitsWinograd(const Window& window) {
  constexpr int64_t kFewestChannels = 32;
  constexpr int64_t kFewestTiles = 96;  // They share the cost of transforming the weights.
  const auto is_plain = [](const Axis& axis) {
    return axis.kernel == winograd::kTaps && axis.stride == 1 && axis.dilation == 1;
  };
  const auto is_wide = [](int64_t channels) {
    return channels >= kFewestChannels && channels % 16 == 0;
  };
  const int64_t tiles = winograd::Tiles(window).count();
  const bool are_mostly_full = 10 * tiles <= window.batch * window.out_area();
  return window.channels_last && window.groups == 1 && is_plain(window.rows) &&
         is_plain(window.columns) && is_wide(window.in_channels) && is_wide(window.out_channels) &&
         tiles >= kFewestTiles && are_mostly_full;
}

int64_t WinogradWeightFloats(const Window& window) {
  return winograd::kPoints *
         std::max(winograd::PlaneFloats(window.in_channels, window.out_channels),
                  winograd::PlaneFloats(window.out_channels, window.in_channels));
}

int64_t WinogradScratchFloats(const Window& window) {
  const int64_t rows = winograd::Tiles(window).largest_block();
  return winograd::kPoints * (winograd::PlaneFloats(rows, window.in_channels) +
                              winograd::PlaneFloats(rows, window.out_channels)) +
         window.in_channels + window.out_channels;
}

Window Reversed(Window window) {
  std::swap(window.in_channels, window.out_channels);
  for (Axis* axis : {&window.rows, &window.columns}) {
    std::swap(axis->in, axis->out);
    axis->pad_before = axis->kernel - 1 - axis->pad_before;
    axis->pad_after = axis->kernel - 1 - axis->pad_after;
  }
  return window;
}

void WeightsToPoints(const Window& window, bool reversed, const float* weights, float* points) {
  HWY_DYNAMIC_DISPATCH(WeightsToPoints)(window, reversed, weights, points);
}

void MultiplyWinograd(const Window& window, const float* x, const float* points, Ending ending,
                      float* scratch, float* y) {
  HWY_DYNAMIC_DISPATCH(MultiplyWinograd)(window, x, points, ending, scratch, y);
}

void CorrelateWinograd(const Window& window, const float* x, const float* dy, bool adds,
                       float* scratch, float* points) {
  HWY_DYNAMIC_DISPATCH(CorrelateWinograd)(window, x, dy, adds, scratch, points);
}

void PointsToGradient(const Window& window, const float* points, Siblings siblings, float* dw) {
  HWY_DYNAMIC_DISPATCH(PointsToGradient)(window, points, siblings, dw);
}

}  // namespace ddp::engine::cpu
#endif
