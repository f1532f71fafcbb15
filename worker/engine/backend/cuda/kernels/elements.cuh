#pragma once

#include "worker/engine/backend/cuda/kernels/common.cuh"

// Kernels with a thread for each element.
namespace ddp::engine::cuda {

__device__ inline void Run(const LoadSamples& p) {
  if (PastEnd(p)) return;
  const SampleSource& source = p.source;
  const unsigned feature = Element() % source.size;
  const int64_t at = source.rows[Element() / source.size] * source.size + feature;
  const float value = source.is_bytes
                          ? static_cast<float>(static_cast<const uint8_t*>(source.data)[at])
                          : static_cast<const float*>(source.data)[at];
  const unsigned channel = feature / (source.size / source.channels);
  Set(p.x, Element(),
      (value / source.full_scale - source.mean[channel]) / source.deviation[channel]);
}

inline Grid GridFor(const Add& p) { return {(p.count + 4 * kBlock - 1) / (4 * kBlock), kBlock}; }

// All loads come before the stores, which may be to the same place.
__device__ inline void Run(const Add& p) {
  const unsigned first = 4 * blockIdx.x * kBlock + threadIdx.x;
  float sums[4];
  for (unsigned k = 0, i = first; k < 4; ++k, i += kBlock)
    sums[k] = i < p.count ? p.a[i] + p.b[i] : 0;
  for (unsigned k = 0, i = first; k < 4; ++k, i += kBlock) {
    if (i < p.count) p.out[i] = sums[k];
  }
}

__device__ inline void Run(const ResampleAxis& p) {
  if (PastEnd(p)) return;
  const unsigned line = Element() / p.inner;
  const unsigned first = line / p.out_length * p.in_length * p.inner + Element() % p.inner;
  const float* starts = p.starts + line % p.out_length;
  float sum = 0;
  for (unsigned tap = __float_as_uint(starts[0]); tap < __float_as_uint(starts[1]); ++tap)
    sum += p.taps[2 * tap + 1] * Get(p.x, first + __float_as_uint(p.taps[2 * tap]) * p.inner);
  Set(p.y, Element(), sum);
}

// -1 if the index is out of range.
__device__ inline int RowOf(const Picks& p, int outer, int pick, int column) {
  const float index = p.indices[outer * p.strides[0] + pick * p.strides[1] + column * p.strides[2]];
  const auto length = static_cast<float>(p.length);
  if (!(index >= -length && index < length)) return -1;
  const auto row = static_cast<int>(index);
  return row < 0 ? row + p.length : row;
}

__device__ inline void Run(const GatherPicks& p) {
  if (PastEnd(p)) return;
  const Picks& picks = p.picks;
  const int i = static_cast<int>(Element());
  const int outer = i / picks.inner / picks.picks;
  const int row = RowOf(picks, outer, i / picks.inner % picks.picks, i % picks.inner);
  const int at = (outer * picks.length + row) * picks.inner + i % picks.inner;
  Set(p.y, i, row < 0 ? NAN : Get(p.table, at));
}

inline Grid GridFor(const ScatterPicks& p) { return {(p.count + kWarp - 1) / kWarp, kWarp}; }

// One thread makes all additions to an element, in the picks' order. They are atomic only because
// it need not wait for those.
__device__ inline void Run(const ScatterPicks& p) {
  constexpr int kInFlight = 16;
  if (PastEnd(p)) return;
  const Picks& picks = p.picks;
  const int column = static_cast<int>(Element() % picks.inner);
  const int share = static_cast<int>(Element() / picks.inner % kScatterShares);
  const int outer = static_cast<int>(Element() / picks.inner / kScatterShares);
  for (int first = 0; first < picks.picks; first += kInFlight) {
    int rows[kInFlight];
    float terms[kInFlight];
    for (int k = 0; k < kInFlight; ++k) {
      const int pick = first + k < picks.picks ? first + k : first;
      const int row = RowOf(picks, outer, pick, column);
      rows[k] = pick == first + k && row % kScatterShares == share ? row : -1;
      terms[k] =
          Get(p.updates, (outer * picks.picks + (rows[k] < 0 ? 0 : pick)) * picks.inner + column);
    }
    for (int k = 0; k < kInFlight; ++k) {
      if (rows[k] < 0) continue;
      float& to = p.table[(outer * picks.length + rows[k]) * picks.inner + column];
      if (const auto fn = static_cast<Fn>(p.combine); fn == Fn::kAdd) {
        atomicAdd(&to, terms[k]);
      } else {
        to = fn == Fn::kMul   ? to * terms[k]
             : fn == Fn::kMax ? Evaluate(Fn::kMax, to, terms[k], 0.0F)
             : fn == Fn::kMin ? Evaluate(Fn::kMin, to, terms[k], 0.0F)
                              : terms[k];
      }
    }
  }
}

__device__ inline void Run(const MapIntegers& p) {
  if (!PastEnd(p)) p.map.Compute(p.a, p.b, p.y, Element());
}

__device__ inline void Run(const RankElements& p) {
  if (PastEnd(p)) return;
  const int row = static_cast<int>(Element() / p.length);
  const int own = static_cast<int>(Element() % p.length);
  const auto at = [&](int i, int part) { return Get(p.x, (row * p.length + i) * p.parts + part); };
  int rank = 0;
  for (int other = 0; other < p.length && rank < p.top; ++other)
    rank += RanksBefore(at, p.parts, p.largest != 0, other, own) ? 1 : 0;
  if (rank < p.top) p.indices[row * p.top + rank] = static_cast<float>(own);
}

}  // namespace ddp::engine::cuda
