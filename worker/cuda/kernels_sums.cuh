#pragma once

#include "worker/cuda/kernels_common.cuh"

// Sums, softmax and cross-entropy.
namespace ddp::cuda {

inline Grid GridFor(const SumChannels& p) {
  return {p.channels, ThreadsToReduce(p.samples * p.area)};
}
inline Grid GridFor(const SumSlices& p) {
  return ColumnTile::GridFor(p.outer, p.length, p.inner, p.slices);
}
inline Grid GridFor(const SoftmaxRows& p) { return {p.rows, ThreadsToReduce(p.length)}; }
inline Grid GridFor(const CrossEntropyRows& p) { return {p.rows, ThreadsToReduce(p.classes)}; }

__device__ inline void Run(const SumChannels& p) {
  float sum = 0;
  for (unsigned i = threadIdx.x; i < p.samples * p.area; i += blockDim.x) {
    sum += p.in[(i / p.area * p.channels + blockIdx.x) * p.area + i % p.area];
  }
  sum = SumBlock(sum);
  if (threadIdx.x == 0) p.out[blockIdx.x] = sum;
}

__device__ inline void Run(const SumSlices& p) {
  const ColumnTile tile(p.length, p.inner, p.slices);
  const float* matrix = p.in + tile.output / p.slices * p.length * p.inner;
  float sum = 0;
  for (int row = tile.first; row < tile.end; row += tile.step)
    sum += matrix[row * p.inner + tile.column];
  sum = tile.Sum(sum);
  if (tile.writes) p.out[tile.output * p.inner + tile.column] = sum;
}

__device__ inline float LargestOfRow(const float* x, int count) {
  float largest = x[0];
  ForRow(count, [&](int i) { largest = fmaxf(largest, x[i]); });
  return ReduceBlock(largest, [](float a, float b) { return fmaxf(a, b); });
}

__device__ inline void Run(const SoftmaxRows& p) {
  const float* x = p.x + blockIdx.x * p.length;
  float* out = p.out + blockIdx.x * p.length;
  if (p.dy == nullptr) {
    const float largest = LargestOfRow(x, p.length);
    const float sum = SumRow(p.length, [&](int i) { return expf(x[i] - largest); });
    ForRow(p.length, [&](int i) {
      out[i] = p.logarithm ? x[i] - largest - logf(sum) : expf(x[i] - largest) / sum;
    });
    return;
  }
  const float* dy = p.dy + blockIdx.x * p.length;
  const float sum = SumRow(p.length, [&](int i) { return p.logarithm ? dy[i] : dy[i] * x[i]; });
  // Attention zeroes a row that is masked throughout, and it gets no gradient.
  ForRow(p.length, [&](int i) {
    out[i] = isnan(x[0]) ? 0 : p.logarithm ? dy[i] - expf(x[i]) * sum : x[i] * (dy[i] - sum);
  });
}

__device__ inline void Run(const CrossEntropyRows& p) {
  const float* x = p.logits + blockIdx.x * p.classes;
  float* dx = p.gradient == nullptr ? nullptr : p.gradient + blockIdx.x * p.classes;
  float* totals = p.totals + blockIdx.x * 5;
  const float given = p.labels[blockIdx.x];
  if (given == p.ignore_index || !(given >= 0 && given < static_cast<float>(p.classes))) {
    if (dx != nullptr) ForRow(p.classes, [&](int k) { dx[k] = 0; });
    ForRow(5, [&](int i) { totals[i] = i == 0 && given != p.ignore_index ? NAN : 0; });
    return;
  }
  const int label = static_cast<int>(given);
  const auto weight_of = [&](int k) { return p.class_weights == nullptr ? 1 : p.class_weights[k]; };
  const float spread = p.label_smoothing / static_cast<float>(p.classes);
  const float peak = (1 - p.label_smoothing) * weight_of(label);
  const float largest = LargestOfRow(x, p.classes);
  const float sum = SumRow(p.classes, [&](int k) { return expf(x[k] - largest); });
  const auto surprise = [&](int k) { return logf(sum) - (x[k] - largest); };
  const float place = SumRow(p.classes, [&](int k) {
    return (k < label ? x[k] >= x[label] : x[k] > x[label]) ? 1.0F : 0.0F;
  });
  float loss = peak * surprise(label);
  float mass = peak;
  if (spread > 0) {
    loss += spread * SumRow(p.classes, [&](int k) { return weight_of(k) * surprise(k); });
    mass += spread * SumRow(p.classes, weight_of);
  }
  if (dx != nullptr) {
    ForRow(p.classes, [&](int k) {
      dx[k] = expf(x[k] - largest) * (mass / sum) - spread * weight_of(k) - (k == label ? peak : 0);
    });
  }
  if (threadIdx.x != 0) return;
  totals[0] = loss;
  totals[1] = weight_of(label);
  totals[2] = 1;
  totals[3] = place == 0 ? 1 : 0;
  totals[4] = place < static_cast<float>(p.top_k) ? 1 : 0;
}

}  // namespace ddp::cuda
