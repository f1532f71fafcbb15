#pragma once

#include "worker/cuda/kernels_common.cuh"

// Kernels with a thread for each element.
namespace ddp::cuda {

__device__ inline void Run(const LoadSamples& p) {
  if (PastEnd(p)) return;
  const SampleSource& source = p.source;
  const unsigned feature = Element() % source.size;
  const int64_t at = source.rows[Element() / source.size] * source.size + feature;
  const float value = source.is_bytes
                          ? static_cast<float>(static_cast<const uint8_t*>(source.data)[at])
                          : static_cast<const float*>(source.data)[at];
  const unsigned channel = feature / (source.size / source.channels);
  p.x[Element()] = (value / source.full_scale - source.mean[channel]) / source.deviation[channel];
}

// Rounds to nearest, ties to even.
__device__ inline void Run(const Narrow& p) {
  if (PastEnd(p)) return;
  constexpr unsigned kNan = 0x7fc0;
  const float value = p.in[Element()];
  const unsigned bits = __float_as_uint(value);
  p.out[Element()] =
      static_cast<Bfloat16>(isnan(value) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

__device__ inline void Run(const Finish& p) {
  if (PastEnd(p)) return;
  const unsigned i = Element();
  float value = p.narrow != nullptr ? __uint_as_float(unsigned{p.narrow[i]} << 16) : p.out[i];
  if (p.bias != nullptr) value += p.bias[i / p.area % p.channels];
  p.out[i] = p.relu ? Rectify(value) : value;
}

__device__ inline void Run(const Add& p) {
  if (!PastEnd(p)) p.out[Element()] = p.a[Element()] + p.b[Element()];
}

__device__ inline int PlaceIn(const View& view) {
  int place = view.offset;
  unsigned rest = Element();
  for (int axis = view.rank - 1; axis > 0; rest /= view.shape[axis--])
    place += static_cast<int>(rest % view.shape[axis]) * view.strides[axis];
  return place + static_cast<int>(rest) * view.strides[0];
}

// All threads follow the same instructions, so none of them diverges.
__device__ inline void Run(const MapElements& p) {
  if (PastEnd(p)) return;
  float values[kMostRegisters];
  for (int i = 0; i < p.length; ++i) {
    const Instruction next = p.code[i];
    const int operands = OperandsOf(next.fn);
    if (operands > 0) {
      values[next.out] = Evaluate(next.fn, values[next.a], operands > 1 ? values[next.b] : 0,
                                  operands > 2 ? values[next.word] : 0);
    } else if (next.fn == Fn::kInput) {
      values[next.out] = p.inputs[next.word][PlaceIn(p.views[next.word])];
    } else {
      values[next.out] = next.fn == Fn::kConstant
                             ? __uint_as_float(next.word)
                             : p.step->key.With(p.piece).With(next.word).Uniform(Element());
    }
  }
  for (int i = 0; i < kMostFormulaInputs && p.outputs[i] != nullptr; ++i)
    p.outputs[i][Element()] = values[p.results[i]];
}

__device__ inline void Run(const PlacePart& p) {
  if (PastEnd(p)) return;
  const float value = p.from[PlaceIn(p.source)];
  float& target = p.to[PlaceIn(p.target)];
  target = p.adds ? target + value : value;
}

__device__ inline void Run(const ResampleAxis& p) {
  if (PastEnd(p)) return;
  const unsigned line = Element() / p.inner;
  const float* x = p.x + line / p.out_length * p.in_length * p.inner + Element() % p.inner;
  const float* starts = p.starts + line % p.out_length;
  float sum = 0;
  for (unsigned tap = __float_as_uint(starts[0]); tap < __float_as_uint(starts[1]); ++tap)
    sum += p.taps[2 * tap + 1] * x[__float_as_uint(p.taps[2 * tap]) * p.inner];
  p.y[Element()] = sum;
}

// -1 if the index is out of range.
__device__ inline int RowOf(const Picks& p, int outer, int pick, int column) {
  const float index = p.indices[outer * p.strides[0] + pick * p.strides[1] + column * p.strides[2]];
  const auto length = static_cast<float>(p.length);
  return index >= -length && index < length ? (static_cast<int>(index) + p.length) % p.length : -1;
}

__device__ inline void Run(const GatherPicks& p) {
  if (PastEnd(p)) return;
  const Picks& picks = p.picks;
  const int i = static_cast<int>(Element());
  const int outer = i / picks.inner / picks.picks;
  const int row = RowOf(picks, outer, i / picks.inner % picks.picks, i % picks.inner);
  p.y[i] = row < 0 ? NAN : p.table[(outer * picks.length + row) * picks.inner + i % picks.inner];
}

__device__ inline void Run(const ScatterPicks& p) {
  if (PastEnd(p)) return;
  const Picks& picks = p.picks;
  const int column = static_cast<int>(Element() % picks.inner);
  const int share = static_cast<int>(Element() / picks.inner % kScatterShares);
  const int outer = static_cast<int>(Element() / picks.inner / kScatterShares);
  for (int pick = 0; pick < picks.picks; ++pick) {
    const int row = RowOf(picks, outer, pick, column);
    if (row < 0 || row % kScatterShares != share) continue;
    p.dtable[(outer * picks.length + row) * picks.inner + column] +=
        p.dy[(outer * picks.picks + pick) * picks.inner + column];
  }
}

}  // namespace ddp::cuda
