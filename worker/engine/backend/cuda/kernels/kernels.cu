// The tests also compile this file for the host, so it keeps to a plain part of CUDA: one
// dimension, shared memory, __syncthreads and shuffles.

#include "worker/engine/backend/cuda/kernels/commit.cuh"
#include "worker/engine/backend/cuda/kernels/elements.cuh"
#include "worker/engine/backend/cuda/kernels/pool.cuh"
#include "worker/engine/backend/cuda/kernels/sums.cuh"
#include "worker/engine/backend/cuda/kernels/update.cuh"

namespace ddp::engine::cuda {

// A bound that is larger than a kernel's blocks leaves it too few registers.
template <typename Arguments>
constexpr int kMaxThreads = kBlock;
template <>
constexpr int kMaxThreads<CrossEntropyRows> = kLargestBlock;
template <>
constexpr int kMaxThreads<UpdateChunks> = kLargestBlock;

// As a grid constant, the arguments are read where they lie, not copied for every thread.
template <typename Arguments>
__global__ void __launch_bounds__(kMaxThreads<Arguments>, 1)
    Kernel(const __grid_constant__ Arguments arguments) {
  Run(arguments);
}

template <typename Arguments>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream) {
  const Grid grid = GridFor(arguments);
  if (grid.threads > kMaxThreads<Arguments>) return cudaErrorInvalidConfiguration;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, Kernel<Arguments>, arguments);
}

template cudaError_t Launch(const Add&, cudaStream_t);
template cudaError_t Launch(const CheckTokens&, cudaStream_t);
template cudaError_t Launch(const ChecksumValues&, cudaStream_t);
template cudaError_t Launch(const Conclude&, cudaStream_t);
template cudaError_t Launch(const CrossEntropyRows&, cudaStream_t);
template cudaError_t Launch(const GatherPicks&, cudaStream_t);
template cudaError_t Launch(const Lap&, cudaStream_t);
template cudaError_t Launch(const LoadSamples&, cudaStream_t);
template cudaError_t Launch(const MapIntegers&, cudaStream_t);
template cudaError_t Launch(const MaxPool&, cudaStream_t);
template cudaError_t Launch(const MaxPoolGradient&, cudaStream_t);
template cudaError_t Launch(const RankElements&, cudaStream_t);
template cudaError_t Launch(const ResampleAxis&, cudaStream_t);
template cudaError_t Launch(const ScatterPicks&, cudaStream_t);
template cudaError_t Launch(const SquareChunks&, cudaStream_t);
template cudaError_t Launch(const Stamp&, cudaStream_t);
template cudaError_t Launch(const SumSlices&, cudaStream_t);
template cudaError_t Launch(const UpdateChunks&, cudaStream_t);
template cudaError_t Launch(const WriteSeed&, cudaStream_t);
template cudaError_t Launch(const WriteTokens&, cudaStream_t);

}  // namespace ddp::engine::cuda
