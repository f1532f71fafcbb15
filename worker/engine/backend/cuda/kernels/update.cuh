#pragma once

#include "worker/engine/backend/cuda/kernels/common.cuh"

// The end of a step.
namespace ddp::engine::cuda {

inline Grid GridFor(const Conclude& /*p*/) { return {1, 1}; }
inline Grid GridFor(const Stamp& /*p*/) { return {1, 1}; }
inline Grid GridFor(const WriteSeed& /*p*/) { return {1, 1}; }
inline Grid GridFor(const Lap& /*p*/) { return {1, 1}; }
inline Grid GridFor(const SquareChunks& p) { return {p.chunk_count, kBlock}; }
inline Grid GridFor(const UpdateChunks& p) { return {p.gradient.chunk_count, kLargestBlock}; }

__device__ inline uint64_t Nanoseconds() {
#ifdef __CUDACC__
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return HostNanoseconds();
#endif
}

__device__ inline void Run(const Stamp& p) { *p.clock = Nanoseconds(); }

__device__ inline void Run(const WriteSeed& p) {
  const RandomKey key = p.step->key.With(p.micro_batch).With(p.stream);
  p.words[0] = uint64_t{key.high} << 32 | key.low;
  p.words[2] = 0;
}

__device__ inline void Run(const Lap& p) {
  const uint64_t now = Nanoseconds();
  *p.total += now - *p.clock;
  *p.clock = now;
}

// Each term is a one-to-one function of the value's bits, so no single change goes unseen.
__device__ inline void Run(const ChecksumValues& p) {
  if (PastEnd(p)) return;
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  constexpr unsigned kExponent = 0x7f800000;
  uint64_t sum = 0;
  uint64_t not_finite = 0;
  for (int64_t i = Element(); i < p.size; i += p.count) {
    const unsigned bits = __float_as_uint(p.values[i]);
    uint64_t term = static_cast<uint64_t>(i) << 32 | bits;
    for (int round = 0; round < 3; ++round) term = (term ^ term >> 29) * kOdd;
    sum += term;
    not_finite += (bits & kExponent) == kExponent ? 1 : 0;
  }
  p.parts[Element()] = sum;
  p.parts[p.count + Element()] = not_finite;
}

// A branch that this launch did not use has an older time, which changes no maximum.
__device__ inline void Run(const Conclude& p) {
  uint64_t computed = 0;
  for (int i = 0; i < p.clock_count; ++i)
    computed = p.clocks[i] > computed ? p.clocks[i] : computed;
  *p.outcome = {{p.stats[0], p.stats[1], p.stats[2], p.stats[3], p.stats[4]},
                1e-9F * static_cast<float>(computed - p.clocks[0]),
                1e-9F * static_cast<float>(Nanoseconds() - computed),
                *p.failed == 0};
}

__device__ inline float GradientAt(const SquareChunks& p, int64_t at) {
  return p.sums[at] / DivisorFor(p.stats[1]);
}

__device__ inline void Run(const SquareChunks& p) {
  const UpdateChunk chunk = p.chunks[blockIdx.x];
  const float sum = SumRow(chunk.is_statistic ? 0 : chunk.count, [&](int i) {
    return GradientAt(p, chunk.offset + i) * GradientAt(p, chunk.offset + i);
  });
  if (threadIdx.x == 0) p.squares[blockIdx.x] = sum;
}

__device__ inline void Run(const UpdateChunks& p) {
  if (!p.outcome->whole) return;
  const UpdateChunk chunk = p.gradient.chunks[blockIdx.x];
  const UpdateRule& rule = p.rule;
  const float clip = ClipFactor(rule.largest_norm, p.gradient.squares[0]);
  const float rate = chunk.learning_rate * p.step->rate_factor;
  ForRow(chunk.count, [&](int index) {
    const int64_t i = chunk.offset + index;
    float& weight = p.weights[i];
    if (chunk.is_statistic) {
      weight += p.gradient.sums[i] / rule.samples;
      return;
    }
    float gradient = GradientAt(p.gradient, i) * clip;
    if (rule.optimizer == Optimizer::kAdamW) {
      weight *= 1 - rate * chunk.weight_decay;
    } else {
      gradient += chunk.weight_decay * weight;
    }
    if (rule.optimizer != Optimizer::kSgd) {
      const float first = p.first_moment[i] =
          rule.momentum * p.first_moment[i] + rule.one_minus_momentum * gradient;
      const float second = p.second_moment[i] =
          rule.beta * p.second_moment[i] + rule.one_minus_beta * gradient * gradient;
      gradient = first / p.step->first_correction /
                 (sqrtf(second) / p.step->second_correction + rule.epsilon);
    } else if (rule.momentum != 0) {
      const float velocity = p.first_moment[i] = rule.momentum * p.first_moment[i] + gradient;
      gradient = rule.nesterov ? gradient + rule.momentum * velocity : velocity;
    }
    weight -= rate * gradient;
  });
}

}  // namespace ddp::engine::cuda
