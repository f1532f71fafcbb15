#pragma once

#include "worker/engine/backend/cpu/kernels/winograd_tiles.h"

// The matrices of kernels/row_winograd.h.
namespace ddp::engine::cpu::row_winograd {

inline constexpr int kTaps = 5;
inline constexpr int kOutputs = 4;
inline constexpr int kPoints = kOutputs + kTaps - 1;

// Polynomials are evaluated at these, and at infinity.
inline constexpr std::array<double, kPoints - 1> kAt = {0, 1, -1, 0.5, -0.5, 2, -2};
// There, a tile of the output's gradient is its plain sum, which is the bias's.
inline constexpr int kPointOfOne = 1;

// Row i has the coefficients of the polynomial that is zero at all finite points but number i.
inline constexpr auto kFromInput = [] {
  winograd::Matrix<kPoints, kPoints> matrix = {};
  for (size_t i = 0; i < kPoints; ++i) {
    matrix[i][0] = 1;
    for (size_t root = 0; root < kAt.size(); ++root) {
      for (size_t power = kPoints; root != i && power-- > 0;)
        matrix[i][power] = static_cast<float>((power > 0 ? matrix[i][power - 1] : 0) -
                                              kAt[root] * matrix[i][power]);
    }
  }
  return matrix;
}();

// Each point's powers, over its Lagrange denominator if `divided`.
template <size_t kCount>
constexpr winograd::Matrix<kPoints, kCount> Powers(bool divided) {
  winograd::Matrix<kPoints, kCount> matrix = {};
  for (size_t i = 0; i < kAt.size(); ++i) {
    double value = 1;
    for (size_t root = 0; divided && root < kAt.size(); ++root)
      value /= root == i ? 1 : kAt[i] - kAt[root];
    for (size_t power = 0; power < kCount; ++power, value *= kAt[i])
      matrix[i][power] = static_cast<float>(value);
  }
  matrix.back().back() = 1;
  return matrix;
}

inline constexpr auto kFromWeights = Powers<kTaps>(true);
inline constexpr auto kFromGradient = Powers<kOutputs>(false);
inline constexpr auto kToOutput = winograd::Transposed(kFromGradient);
inline constexpr auto kToInput = winograd::Transposed(kFromInput);
inline constexpr auto kToWeights = winograd::Transposed(kFromWeights);

}  // namespace ddp::engine::cpu::row_winograd
