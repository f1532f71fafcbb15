#pragma once

#include "worker/cuda/kernels_common.cuh"

// Max pooling.
namespace ddp::cuda {

__device__ inline void Run(const MaxPool& p) {
  if (PastEnd(p)) return;
  const unsigned i = Element() / p.inner;
  const int top = static_cast<int>(i / p.columns.out % p.rows.out) * p.rows.stride - p.rows.pad;
  const int left = static_cast<int>(i % p.columns.out) * p.columns.stride - p.columns.pad;
  const float* plane = p.x +
                       i / (p.rows.out * p.columns.out) * (p.rows.in * p.columns.in) * p.inner +
                       Element() % p.inner;
  float best = 0;
  int winner = -1;
  for (int a = 0, row = top; a < p.rows.kernel && row < p.rows.in; ++a, row += p.rows.dilation) {
    for (int b = 0, column = left; b < p.columns.kernel && column < p.columns.in;
         ++b, column += p.columns.dilation) {
      if (row < 0 || column < 0) continue;
      const float value = plane[(row * p.columns.in + column) * p.inner];
      if (winner < 0 || value > best || isnan(value)) {
        best = value;
        winner = row * p.columns.in + column;
      }
    }
  }
  p.y[Element()] = p.relu ? Rectify(best) : best;
  p.choice[Element()] = p.relu && best <= 0 ? -1 : winner;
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
__device__ inline void Run(const MaxPoolGradient& p) {
  if (PastEnd(p)) return;
  const unsigned area = p.rows.in * p.columns.in;
  const int position = static_cast<int>(Element() / p.inner % area);
  const unsigned plane = Element() / p.inner / area * (p.rows.out * p.columns.out);
  const Windows rows(p.rows, position / p.columns.in);
  const Windows columns(p.columns, position % p.columns.in);
  float sum = 0;
  for (int row = rows.first; row < rows.end; ++row) {
    for (int column = columns.first; column < columns.end; ++column) {
      const unsigned output =
          (plane + row * p.columns.out + column) * p.inner + Element() % p.inner;
      if (p.choice[output] == position) sum += p.dy[output];
    }
  }
  p.dx[Element()] = sum;
}

}  // namespace ddp::cuda
