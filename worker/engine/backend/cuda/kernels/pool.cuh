#pragma once

#include "worker/engine/backend/cuda/kernels/common.cuh"

// Max pooling.
namespace ddp::engine::cuda {

__device__ inline int Reach(const PoolAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

template <int kLanes>
__device__ void Pool(const MaxPool& p) {
  const auto& [choice, rows, columns, inner, lanes] = p.windows;
  const unsigned element = Element() * kLanes;
  const unsigned i = element / inner;
  const int top = static_cast<int>(i / columns.out % rows.out) * rows.stride - rows.pad;
  const int left = static_cast<int>(i % columns.out) * columns.stride - columns.pad;
  const unsigned plane =
      i / (rows.out * columns.out) * (rows.in * columns.in) * inner + element % inner;
  Pack<kLanes> best = {};
  Pack<kLanes> winner;
  for (int k = 0; k < kLanes; ++k) winner[k] = -1;
  for (int row = top; row < top + Reach(rows) && row < rows.in; row += rows.dilation) {
    for (int column = left; column < left + Reach(columns) && column < columns.in;
         column += columns.dilation) {
      if (row < 0 || column < 0) continue;
      const auto x =
          Load<kLanes>(p.x.data, p.x.narrow, plane + (row * columns.in + column) * inner);
      const auto place = static_cast<float>((row - top) * Reach(columns) + column - left);
      for (int k = 0; k < kLanes; ++k) {
        if (winner[k] < 0 || x[k] > best[k] || isnan(x[k])) best[k] = x[k], winner[k] = place;
      }
    }
  }
  for (int k = 0; k < kLanes; ++k) {
    if (p.relu && best[k] <= 0) best[k] = 0, winner[k] = -1;
  }
  Store(p.y.data, p.y.narrow, element, best);
  Store(choice.data, choice.narrow, element, winner);
}

__device__ inline void Run(const MaxPool& p) {
  if (!PastEnd(p)) p.windows.lanes == 1 ? Pool<1>(p) : Pool<8>(p);
}

// The outputs whose windows reach from before an input position to after it.
struct Windows {
  __device__ Windows(const PoolAxis& axis, int position) {
    const int earliest = position + axis.pad - (axis.kernel - 1) * axis.dilation;
    const int past = (position + axis.pad) / axis.stride + 1;
    first = earliest <= 0 ? 0 : (earliest + axis.stride - 1) / axis.stride;
    end = past < axis.out ? past : axis.out;
  }
  int first;
  int end;
};

// Each input gathers from the windows that chose it. Scattering would need atomics.
template <int kLanes>
__device__ void Unpool(const MaxPoolGradient& p) {
  const auto& [choice, rows, columns, inner, lanes] = p.windows;
  const unsigned element = Element() * kLanes;
  const unsigned i = element / inner;
  const int in_row = static_cast<int>(i / columns.in % rows.in);
  const int in_column = static_cast<int>(i % columns.in);
  const unsigned plane =
      i / (rows.in * columns.in) * (rows.out * columns.out) * inner + element % inner;
  const Windows down(rows, in_row);
  const Windows across(columns, in_column);
  Pack<kLanes> sum = {};
  for (int row = down.first; row < down.end; ++row) {
    for (int column = across.first; column < across.end; ++column) {
      const unsigned output = plane + (row * columns.out + column) * inner;
      const auto winner = Load<kLanes>(choice.data, choice.narrow, output);
      const auto dy = Load<kLanes>(p.dy.data, p.dy.narrow, output);
      const auto place =
          static_cast<float>((in_row + rows.pad - row * rows.stride) * Reach(columns) + in_column +
                             columns.pad - column * columns.stride);
      for (int k = 0; k < kLanes; ++k) sum[k] += winner[k] == place ? dy[k] : 0;
    }
  }
  Store(p.dx.data, p.dx.narrow, element, sum);
}

__device__ inline void Run(const MaxPoolGradient& p) {
  if (!PastEnd(p)) p.windows.lanes == 1 ? Unpool<1>(p) : Unpool<8>(p);
}

}  // namespace ddp::engine::cuda
