#pragma once

#include <algorithm>
#include <array>

#include "worker/engine/graph/graph.h"

// The matrices and the geometry of kernels/winograd.h.
namespace ddp::engine::cpu::winograd {

inline constexpr int kTaps = 3;
inline constexpr int kOutputs = 4;
inline constexpr int kSide = kOutputs + kTaps - 1;
inline constexpr int kPoints = kSide * kSide;

template <size_t kRows, size_t kColumns>
using Matrix = std::array<std::array<float, kColumns>, kRows>;

template <size_t kRows, size_t kColumns>
constexpr Matrix<kColumns, kRows> Transposed(const Matrix<kRows, kColumns>& matrix) {
  Matrix<kColumns, kRows> result = {};
  for (size_t i = 0; i < kRows * kColumns; ++i)
    result[i % kColumns][i / kColumns] = matrix[i / kColumns][i % kColumns];
  return result;
}

// Polynomials are evaluated at 0, ±a, ±b and infinity. These round better than 1 and 2.
inline constexpr float kA = 0.625F;
inline constexpr float kB = 1.5F;
inline constexpr float kAA = kA * kA;
inline constexpr float kBB = kB * kB;

inline constexpr Matrix<kSide, kSide> kFromInput = {{{kAA * kBB, 0, -kAA - kBB, 0, 1, 0},
                                                     {0, -kBB* kA, -kBB, kA, 1, 0},
                                                     {0, kBB* kA, -kBB, -kA, 1, 0},
                                                     {0, -kAA* kB, -kAA, kB, 1, 0},
                                                     {0, kAA* kB, -kAA, -kB, 1, 0},
                                                     {0, kAA* kBB, 0, -kAA - kBB, 0, 1}}};

// The filter's value at `point`, over that point's Lagrange denominator.
constexpr std::array<float, kTaps> WeightRow(float point, float other) {
  const float denominator = 2 * point * point * (point * point - other * other);
  return {1 / denominator, point / denominator, point * point / denominator};
}

inline constexpr Matrix<kSide, kTaps> kFromWeights = {{{1 / (kAA * kBB), 0, 0},
                                                       WeightRow(kA, kB),
                                                       WeightRow(-kA, kB),
                                                       WeightRow(kB, kA),
                                                       WeightRow(-kB, kA),
                                                       {0, 0, 1}}};

inline constexpr Matrix<kOutputs, kSide> kToOutput = {
    {{1, 1, 1, 1, 1, 0},
     {0, kA, -kA, kB, -kB, 0},
     {0, kAA, kAA, kBB, kBB, 0},
     {0, kAA* kA, -kAA* kA, kBB* kB, -kBB* kB, 1}}};

inline constexpr auto kFromGradient = Transposed(kToOutput);
inline constexpr auto kToWeights = Transposed(kFromWeights);

// The tiles of a window's output, in blocks that are transformed together.
class Tiles {
 public:
  explicit Tiles(const Window& window)
      : window_(window),
        down_(DivideUp(window.rows.out, kOutputs)),
        across_(DivideUp(window.columns.out, kOutputs)) {}

  int64_t count() const { return window_.batch * down_ * across_; }
  int64_t blocks() const { return DivideUp(count(), kMaxABlock); }
  int64_t largest_block() const { return DivideUp(count(), blocks()); }
  Range Block(int64_t index) const { return EvenShare({0, count()}, blocks(), index); }

  // Where a tile's pixels start, row by row. Those off the image get `outside`.
  template <typename Float>
  auto Inputs(int64_t tile, Float* x, Float* outside) const {
    return Pixels<kSide>(tile, {window_.rows.in, window_.rows.pad_before},
                         {window_.columns.in, window_.columns.pad_before}, window_.in_channels, x,
                         outside);
  }
  template <typename Float>
  auto Outputs(int64_t tile, Float* y, Float* outside) const {
    return Pixels<kOutputs>(tile, {window_.rows.out}, {window_.columns.out}, window_.out_channels,
                            y, outside);
  }

 private:
  static constexpr int64_t kMaxABlock = 64;

  struct Extent {
    int64_t size;
    int64_t padding = 0;
  };

  template <int64_t kLength, typename Float>
  auto Pixels(int64_t tile, Extent rows, Extent columns, int64_t channels, Float* images,
              Float* outside) const {
    const int64_t top = tile / across_ % down_ * kOutputs - rows.padding;
    const int64_t left = tile % across_ * kOutputs - columns.padding;
    Float* image = images + tile / (across_ * down_) * rows.size * columns.size * channels;
    std::array<std::array<Float*, kLength>, kLength> pixels;
    for (int64_t i = 0; i < kLength; ++i) {
      for (int64_t j = 0; j < kLength; ++j) {
        const bool inside =
            Range{0, rows.size}.contains(top + i) && Range{0, columns.size}.contains(left + j);
        pixels[i][j] = inside ? image + ((top + i) * columns.size + left + j) * channels : outside;
      }
    }
    return pixels;
  }

  const Window& window_;
  int64_t down_;
  int64_t across_;
};

// Room for one point's matrix. An odd number of cache lines keeps the points in different sets.
inline int64_t PlaneFloats(int64_t rows, int64_t columns) {
  return (rows * (RoundUp(columns, 64) + 16)) | 16;
}

}  // namespace ddp::engine::cpu::winograd
