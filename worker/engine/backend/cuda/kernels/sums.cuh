#pragma once

#include "worker/engine/backend/cuda/kernels/common.cuh"

// Sums and cross-entropy.
namespace ddp::engine::cuda {

inline Grid GridFor(const SumSlices& p) {
  return ColumnTile::GridFor(p.outer, p.length, p.inner, p.slices);
}
// With long rows, large blocks keep few enough of them in flight that they stay in the cache.
inline Grid GridFor(const CrossEntropyRows& p) {
  return {p.rows, ThreadsToReduce(p.classes / 32, kLargestBlock)};
}

__device__ inline void Run(const SumSlices& p) {
  const ColumnTile tile(p.length, p.inner, p.slices);
  const int matrix = tile.output / p.slices * p.length * p.inner;
  float sum = 0;
  for (int row = tile.first; row < tile.end; row += tile.step)
    sum += Get(p.in, matrix + row * p.inner + tile.column);
  sum = tile.Sum(sum);
  if (tile.writes) Set(p.out, tile.output * p.inner + tile.column, sum);
}

// Calls body(class, logit) for this thread's share of the block's row. If `writes`, its results are
// the gradient. Padding changes only how they travel, and not their order.
template <typename Body>
__device__ void ForClasses(const CrossEntropyRows& p, bool writes, Body body) {
  constexpr int kLanes = 8;
  const unsigned row = blockIdx.x * p.pitch;
  const int stride = static_cast<int>(blockDim.x) * kLanes;
  int first = static_cast<int>(threadIdx.x) * kLanes;
  for (; p.pitch % kLanes == 0 && first + kLanes <= p.classes; first += stride) {
    Pack<kLanes> pack = Load<kLanes>(p.logits.data, p.logits.narrow, row + first);
    for (int k = 0; k < kLanes; ++k) pack[k] = body(first + k, pack[k]);
    if (writes) Store(p.gradient.data, p.gradient.narrow, row + first, pack);
  }
  // As one loop, the compiler leaves it rolled, and the kernel keeps within its registers.
  for (int k = first; k < p.classes; k += (k + 1) % kLanes == 0 ? stride - kLanes + 1 : 1) {
    const float result = body(k, Get(p.logits, row + k));
    if (writes) Set(p.gradient, row + k, result);
  }
}

__device__ inline void Run(const CrossEntropyRows& p) {
  const bool trains = p.gradient.data != nullptr;
  float* stats = p.stats + blockIdx.x * 5;
  const float given = p.labels[blockIdx.x];
  if (given == p.ignore_index || !(given >= 0 && given < static_cast<float>(p.classes))) {
    if (trains) ForClasses(p, true, [](int, float) { return 0.0F; });
    ForRow(5, [&](int i) { stats[i] = i == 0 && given != p.ignore_index ? NAN : 0; });
    return;
  }
  const int label = static_cast<int>(given);
  const float chosen = Get(p.logits, blockIdx.x * p.pitch + label);
  const auto weight_of = [&](int k) { return p.class_weights == nullptr ? 1 : p.class_weights[k]; };
  const auto sum_of = [&](auto term) {
    float sum = 0;
    ForClasses(p, false, [&](int k, float x) { return sum += term(k, x); });
    return SumBlock(sum);
  };
  // One pass finds the largest logit, and sums the exponentials relative to the largest so far.
  float own_largest = chosen;
  float own_sum = 0;
  const float place = sum_of([&](int k, float x) {
    if (x > own_largest) own_sum *= expf(own_largest - x), own_largest = x;
    own_sum += expf(x - own_largest);
    return (k < label ? x >= chosen : x > chosen) ? 1.0F : 0.0F;
  });
  const float largest = ReduceBlock(own_largest, Larger());
  const float sum = SumBlock(own_sum * expf(own_largest - largest));
  const auto surprise = [&](float x) { return logf(sum) - (x - largest); };
  const float spread = p.label_smoothing / static_cast<float>(p.classes);
  const float peak = (1 - p.label_smoothing) * weight_of(label);
  float loss = peak * surprise(chosen);
  float mass = peak;
  if (spread > 0) {
    loss += spread * sum_of([&](int k, float x) { return weight_of(k) * surprise(x); });
    mass += spread * sum_of([&](int k, float) { return weight_of(k); });
  }
  const float share = mass / sum;
  const auto gradient = [&](int k, float x) {
    return expf(x - largest) * share - (k == label ? peak : 0);
  };
  if (trains && spread > 0) {
    ForClasses(p, true, [&](int k, float x) { return gradient(k, x) - spread * weight_of(k); });
  } else if (trains) {
    ForClasses(p, true, gradient);
  }
  if (threadIdx.x != 0) return;
  stats[0] = loss;
  stats[1] = weight_of(label);
  stats[2] = 1;
  stats[3] = place == 0 ? 1 : 0;
  stats[4] = place < static_cast<float>(p.top_k) ? 1 : 0;
}

}  // namespace ddp::engine::cuda
