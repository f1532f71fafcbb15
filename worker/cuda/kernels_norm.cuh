#pragma once

#include "worker/cuda/kernels_common.cuh"

// LayerNorm and BatchNorm.
namespace ddp::cuda {

inline Grid GridFor(const LayerNormRows& p) {
  return {p.norm.rows, ThreadsToReduce(p.norm.columns)};
}
inline Grid GridFor(const SumNormColumns& p) {
  return ColumnTile::GridFor(1, p.norm.rows, p.norm.columns, p.norm.slices);
}

__device__ inline float InverseDeviation(const Norm& p, int row, int column) {
  return p.moments[p.by_rows ? 2 * row + 1 : p.columns + column];
}

__device__ inline float Normalized(const Norm& p, int row, int column) {
  return (p.x[row * p.columns + column] - p.moments[p.by_rows ? 2 * row : column]) *
         InverseDeviation(p, row, column);
}

__device__ inline float ScaleOf(const Norm& p, int column) {
  return p.scale == nullptr ? 1 : p.scale[column];
}

__device__ inline float Affine(const Norm& p, float normalized, int column) {
  return normalized * ScaleOf(p, column) + (p.bias == nullptr ? 0 : p.bias[column]);
}

// dy, where the ReLU let it through.
__device__ inline float Passed(const Norm& p, int row, int column) {
  const float y = p.relu ? Affine(p, Normalized(p, row, column), column) : 0;
  return p.relu && (y <= 0 || y >= p.ceiling) ? 0 : p.dy[row * p.columns + column];
}

__device__ inline void Run(const LayerNormRows& arguments) {
  const Norm& p = arguments.norm;
  const int row = static_cast<int>(blockIdx.x);
  const float* x = p.x + row * p.columns;
  float* out = p.out + row * p.columns;
  const auto mean_of = [&](auto term) {
    return SumRow(p.columns, term) / static_cast<float>(p.columns);
  };
  if (p.dy == nullptr) {
    const float mean = p.centered ? mean_of([&](int i) { return x[i]; }) : 0;
    const float inverse =
        1 / sqrtf(mean_of([&](int i) { return (x[i] - mean) * (x[i] - mean); }) + p.epsilon);
    ForRow(p.columns, [&](int i) { out[i] = Affine(p, (x[i] - mean) * inverse, i); });
    ForRow(2, [&](int i) { p.moments[2 * row + i] = i == 0 ? mean : inverse; });
    return;
  }
  const auto scaled = [&](int i) { return Passed(p, row, i) * ScaleOf(p, i); };
  const float level = p.centered ? mean_of(scaled) : 0;
  const float slope = mean_of([&](int i) { return scaled(i) * Normalized(p, row, i); });
  ForRow(p.columns, [&](int i) {
    out[i] = (scaled(i) - level - Normalized(p, row, i) * slope) * InverseDeviation(p, row, i);
  });
}

__device__ inline void Run(const SumNormColumns& arguments) {
  const Norm& p = arguments.norm;
  const ColumnTile tile(p.rows, p.columns, p.slices);
  float plain = 0;
  float product = 0;
  for (int row = tile.first; row < tile.end; row += tile.step) {
    const float a = p.dy == nullptr ? p.x[row * p.columns + tile.column] - p.x[tile.column]
                                    : Passed(p, row, tile.column);
    plain += a;
    product += a * (p.dy == nullptr ? a : Normalized(p, row, tile.column));
  }
  plain = tile.Sum(plain);
  product = tile.Sum(product);
  if (!tile.writes) return;
  arguments.sums[2 * tile.output * p.columns + tile.column] = plain;
  arguments.sums[(2 * tile.output + 1) * p.columns + tile.column] = product;
}

__device__ inline void Run(const BatchNormMoments& p) {
  if (PastEnd(p)) return;
  const unsigned c = Element();
  const auto rows = static_cast<float>(p.norm.rows);
  const float drift = p.sums[c] / rows;
  const float variance = Rectify(p.sums[p.count + c] / rows - drift * drift);
  const float mean = p.norm.moments[c] = p.norm.x[c] + drift;
  p.norm.moments[p.count + c] = 1 / sqrtf(variance + p.norm.epsilon);
  p.mean_change[c] = p.pull * (mean - p.running_mean[c]);
  p.variance_change[c] =
      rows > 1 ? p.pull * (variance * rows / (rows - 1) - p.running_variance[c]) : 0;
}

__device__ inline void Run(const BatchNormElements& arguments) {
  if (PastEnd(arguments)) return;
  const Norm& p = arguments.norm;
  const int row = static_cast<int>(Element() / p.columns);
  const int c = static_cast<int>(Element() % p.columns);
  const float normalized = Normalized(p, row, c);
  if (p.dy == nullptr) {
    const float y = Affine(p, normalized, c);
    p.out[Element()] = p.relu ? Evaluate(Fn::kClamp, y, 0.0F, p.ceiling) : y;
    return;
  }
  const float common =
      (arguments.sums[c] + normalized * arguments.sums[p.columns + c]) / static_cast<float>(p.rows);
  p.out[Element()] = (Passed(p, row, c) - common) * p.scale[c] * InverseDeviation(p, row, c);
}

}  // namespace ddp::cuda
