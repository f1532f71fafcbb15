#pragma once

#include <cuda_runtime.h>

#include "worker/engine/backend/cuda/kernels/kernels.h"
#include "worker/engine/backend/cuda/kernels/packs.cuh"

// What the kernels share. Only kernels.cu includes this and the other .cuh files.
namespace ddp::engine::cuda {

constexpr int kBlock = 256;
constexpr int kLargestBlock = 1024;

struct Grid {
  int64_t blocks;
  int threads;
};

// Most kernels have a thread for each of `count` elements.
template <typename Arguments>
Grid GridFor(const Arguments& arguments) {
  return {(int64_t{arguments.count} + kBlock - 1) / kBlock, kBlock};
}

inline int ThreadsToReduce(int64_t count, int most = kBlock) {
  int threads = kWarp;
  while (threads < count && threads < most) threads *= 2;
  return threads;
}

// No tensor has 2^31 values, and 32-bit division is several times faster.
__device__ inline unsigned Element() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <typename Arguments>
__device__ bool PastEnd(const Arguments& arguments) {
  return Element() >= static_cast<unsigned>(arguments.count);
}

__device__ inline float Get(Array from, unsigned index) {
  return Load<1>(from.data, from.narrow, index)[0];
}

__device__ inline void Set(Array to, unsigned index, float value) {
  Store<1>(to.data, to.narrow, index, {value});
}

// Combines the block's values in a fixed tree, and gives every thread the result. With a
// `width`, only threads that far apart are combined.
template <typename Combine>
__device__ float ReduceBlock(float value, Combine combine, unsigned width = 1) {
  __shared__ float values[kLargestBlock];
  values[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half >= width; half /= 2) {
    if (threadIdx.x < half)
      values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    __syncthreads();
  }
  const float result = values[threadIdx.x % width];
  __syncthreads();  // The next reduction may use the same array.
  return result;
}

__device__ inline float SumBlock(float value) { return ReduceBlock(value, Plus()); }

// The sum of term(i) over [0, count), for every thread of the block.
template <typename Term>
__device__ float SumRow(int count, Term term) {
  float sum = 0;
  for (unsigned i = threadIdx.x; i < static_cast<unsigned>(count); i += blockDim.x)
    sum += term(static_cast<int>(i));
  return SumBlock(sum);
}

template <typename Body>
__device__ void ForRow(int count, Body body) {
  for (unsigned i = threadIdx.x; i < static_cast<unsigned>(count); i += blockDim.x)
    body(static_cast<int>(i));
}

// A block that sums columns: neighbouring threads read neighbouring columns of one slice of the
// rows, and the rest of the block further rows.
struct ColumnTile {
  __host__ __device__ static int WidthFor(int columns) {
    int width = 1;
    while (width < columns && width < int{kWarp}) width *= 2;
    return width;
  }

  static Grid GridFor(int64_t matrices, int rows, int columns, int slices) {
    const int width = WidthFor(columns);
    return {matrices * slices * ((columns + width - 1) / width),
            ThreadsToReduce(int64_t{rows} / slices * width)};
  }

  __device__ ColumnTile(int rows, int columns, int slices) : width(WidthFor(columns)) {
    const unsigned across = (columns + width - 1) / width;
    column = static_cast<int>(blockIdx.x % across * width + threadIdx.x % width);
    output = static_cast<int>(blockIdx.x / across);
    const int64_t slice = output % slices;
    first = static_cast<int>(rows * slice / slices + threadIdx.x / width);
    end = column < columns ? static_cast<int>(rows * (slice + 1) / slices) : 0;
    step = static_cast<int>(blockDim.x) / width;
    writes = column < columns && static_cast<int>(threadIdx.x) < width;
  }

  __device__ float Sum(float value) const { return ReduceBlock(value, Plus(), width); }

  int width, column, first, end, step;
  int output;  // Which matrix and slice.
  bool writes;
};

}  // namespace ddp::engine::cuda
