// The tests also compile this file for the host, so it keeps to a plain part of CUDA: one
// dimension, shared memory and __syncthreads.

#include <cuda_runtime.h>

#include "worker/cuda/kernels.h"

namespace ddp::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kBlock = 256;

struct Grid {
  int64_t blocks;
  int threads;
};

// Most kernels have a thread for each of `count` elements.
template <typename Arguments>
Grid GridFor(const Arguments& arguments) {
  return {(int64_t{arguments.count} + kBlock - 1) / kBlock, kBlock};
}

int ThreadsToReduce(int64_t count) {
  int threads = kWarp;
  while (threads < count && threads < kBlock) threads *= 2;
  return threads;
}

Grid GridFor(const SumChannels& p) { return {p.channels, ThreadsToReduce(p.samples * p.area)}; }
Grid GridFor(const CrossEntropy& p) { return {p.samples, ThreadsToReduce(p.classes)}; }
Grid GridFor(const Conclude& /*p*/) { return {1, 1}; }
Grid GridFor(const Stamp& /*p*/) { return {1, 1}; }

// No tensor has 2^31 values, and 32-bit division is several times faster.
__device__ unsigned Element() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <typename Arguments>
__device__ bool PastEnd(const Arguments& arguments) {
  return Element() >= static_cast<unsigned>(arguments.count);
}

// Combines the block's values in a fixed tree, and gives every thread the result.
template <typename Combine>
__device__ float ReduceBlock(float value, Combine combine) {
  __shared__ float values[kBlock];
  values[threadIdx.x] = value;
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half)
      values[threadIdx.x] = combine(values[threadIdx.x], values[threadIdx.x + half]);
    __syncthreads();
  }
  const float result = values[0];
  __syncthreads();  // The next reduction may use the same array.
  return result;
}

__device__ float SumBlock(float value) {
  return ReduceBlock(value, [](float a, float b) { return a + b; });
}

// Lets NaN through, so that a diverged job shows in its loss.
__device__ float Rectify(float x) { return x <= 0 ? 0 : x; }

__device__ void Run(const LoadSamples& p) {
  if (PastEnd(p)) return;
  const unsigned feature = Element() % p.sample_size;
  const int64_t at = p.source.rows[Element() / p.sample_size] * p.sample_size + feature;
  const float value =
      p.source.is_bytes ? static_cast<float>(static_cast<const uint8_t*>(p.source.inputs)[at]) / 255
                        : static_cast<const float*>(p.source.inputs)[at];
  const unsigned channel = feature / (p.sample_size / p.source.channels);
  p.x[Element()] = (value - p.source.mean[channel]) / p.source.deviation[channel];
}

// Rounds to nearest, ties to even.
__device__ void Run(const Narrow& p) {
  if (PastEnd(p)) return;
  constexpr unsigned kNan = 0x7fc0;
  const float value = p.in[Element()];
  const unsigned bits = __float_as_uint(value);
  p.out[Element()] =
      static_cast<Bfloat16>(isnan(value) ? kNan : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

__device__ void Run(const Finish& p) {
  if (PastEnd(p)) return;
  const unsigned i = Element();
  float value = p.narrow != nullptr ? __uint_as_float(unsigned{p.narrow[i]} << 16) : p.out[i];
  if (p.bias != nullptr) value += p.bias[i / p.area % p.channels];
  p.out[i] = p.relu ? Rectify(value) : value;
}

__device__ void Run(const SumChannels& p) {
  float sum = 0;
  for (unsigned i = threadIdx.x; i < p.samples * p.area; i += blockDim.x) {
    sum += p.in[(i / p.area * p.channels + blockIdx.x) * p.area + i % p.area];
  }
  sum = SumBlock(sum);
  if (threadIdx.x == 0) p.out[blockIdx.x] = sum;
}

__device__ void Run(const MaxPool& p) {
  if (PastEnd(p)) return;
  const unsigned i = Element();
  const int top = static_cast<int>(i / p.columns.out % p.rows.out) * p.rows.stride - p.rows.pad;
  const int left = static_cast<int>(i % p.columns.out) * p.columns.stride - p.columns.pad;
  const float* plane = p.x + i / (p.rows.out * p.columns.out) * (p.rows.in * p.columns.in);
  float best = 0;
  int winner = -1;
  for (int a = 0, row = top; a < p.rows.kernel && row < p.rows.in; ++a, row += p.rows.dilation) {
    for (int b = 0, column = left; b < p.columns.kernel && column < p.columns.in;
         ++b, column += p.columns.dilation) {
      if (row < 0 || column < 0) continue;
      const float value = plane[row * p.columns.in + column];
      if (winner < 0 || value > best || isnan(value)) {
        best = value;
        winner = row * p.columns.in + column;
      }
    }
  }
  p.y[i] = p.relu ? Rectify(best) : best;
  p.choice[i] = p.relu && best <= 0 ? -1 : winner;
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
__device__ void Run(const MaxPoolGradient& p) {
  if (PastEnd(p)) return;
  const unsigned area = p.rows.in * p.columns.in;
  const int position = static_cast<int>(Element() % area);
  const unsigned plane = Element() / area * (p.rows.out * p.columns.out);
  const Windows rows(p.rows, position / p.columns.in);
  const Windows columns(p.columns, position % p.columns.in);
  float sum = 0;
  for (int row = rows.first; row < rows.end; ++row) {
    for (int column = columns.first; column < columns.end; ++column) {
      const unsigned output = plane + row * p.columns.out + column;
      if (p.choice[output] == position) sum += p.dy[output];
    }
  }
  p.dx[Element()] = sum;
}

__device__ void Run(const ReluGradient& p) {
  if (!PastEnd(p)) p.dx[Element()] = p.y[Element()] <= 0 ? 0 : p.dy[Element()];
}

__device__ void Run(const Add& p) {
  if (!PastEnd(p)) p.out[Element()] = p.a[Element()] + p.b[Element()];
}

// A block a sample. Class numbers are below 2^24, so floats hold them exactly.
__device__ void Run(const CrossEntropy& p) {
  const float* logits = p.logits + blockIdx.x * p.classes;
  const int label = p.source.labels[p.source.rows[blockIdx.x]];
  const int first = static_cast<int>(threadIdx.x);
  const int step = static_cast<int>(blockDim.x);

  float largest = logits[0];
  for (int k = first; k < p.classes; k += step) largest = fmaxf(largest, logits[k]);
  largest = ReduceBlock(largest, [](float a, float b) { return fmaxf(a, b); });

  float sum = 0;
  auto guess = static_cast<float>(p.classes);
  for (int k = first; k < p.classes; k += step) {
    sum += expf(logits[k] - largest);
    if (logits[k] == largest) guess = fminf(guess, static_cast<float>(k));
  }
  sum = SumBlock(sum);
  guess = ReduceBlock(guess, [](float a, float b) { return fminf(a, b); });

  for (int k = first; p.gradient != nullptr && k < p.classes; k += step) {
    p.gradient[blockIdx.x * p.classes + k] =
        expf(logits[k] - largest) / sum - (k == label ? 1.0F : 0.0F);
  }
  if (threadIdx.x != 0) return;
  p.scores[2 * blockIdx.x] = logf(sum) - (logits[label] - largest);
  p.scores[2 * blockIdx.x + 1] = guess == static_cast<float>(label) ? 1 : 0;
}

__device__ uint64_t Nanoseconds() {
#ifdef __CUDACC__
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
#else
  return HostNanoseconds();
#endif
}

__device__ void Run(const Stamp& p) { *p.clock = Nanoseconds(); }

// A branch that this launch did not use has an older time, which changes no maximum.
__device__ void Run(const Conclude& p) {
  uint64_t computed = 0;
  for (int i = 0; i < p.clock_count; ++i)
    computed = p.clocks[i] > computed ? p.clocks[i] : computed;
  *p.outcome = {p.totals[0], p.totals[1], 1e-9F * static_cast<float>(computed - p.clocks[0]),
                1e-9F * static_cast<float>(Nanoseconds() - computed), *p.aborted == 0};
}

__device__ void Run(const Sgd& p) {
  if (PastEnd(p) || !p.outcome->whole) return;
  const unsigned i = Element();
  float step = p.sums[i] / p.samples + p.weight_decay * p.weights[i];
  if (p.momentum != 0) {
    const float velocity = p.velocity[i] = p.momentum * p.velocity[i] + step;
    step = p.nesterov ? step + p.momentum * velocity : velocity;
  }
  p.weights[i] -= p.learning_rate * step;
}

template <typename Arguments>
__global__ void Kernel(Arguments arguments) {
  Run(arguments);
}

}  // namespace

template <typename Arguments>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream) {
  const Grid grid = GridFor(arguments);
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, Kernel<Arguments>, arguments);
}

template cudaError_t Launch(const LoadSamples&, cudaStream_t);
template cudaError_t Launch(const Narrow&, cudaStream_t);
template cudaError_t Launch(const Finish&, cudaStream_t);
template cudaError_t Launch(const SumChannels&, cudaStream_t);
template cudaError_t Launch(const MaxPool&, cudaStream_t);
template cudaError_t Launch(const MaxPoolGradient&, cudaStream_t);
template cudaError_t Launch(const ReluGradient&, cudaStream_t);
template cudaError_t Launch(const Add&, cudaStream_t);
template cudaError_t Launch(const CrossEntropy&, cudaStream_t);
template cudaError_t Launch(const Conclude&, cudaStream_t);
template cudaError_t Launch(const Sgd&, cudaStream_t);
template cudaError_t Launch(const Stamp&, cudaStream_t);

}  // namespace ddp::cuda
