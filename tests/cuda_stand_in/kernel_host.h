#pragma once

// Lets a .cu file compile for the host. Include it first.

#include <math.h>  // NOLINT(modernize-deprecated-headers): CUDA code uses the global names.

#include <bit>
#include <chrono>
#include <functional>
#include <span>

#include <cuda_runtime.h>

// NOLINTBEGIN(bugprone-reserved-identifier): they are CUDA's names.
#undef __shared__
#define __shared__ static  // Blocks run one after another.
#undef __launch_bounds__
#define __launch_bounds__(...)
#define cudaLaunchKernelEx stand_in::LaunchKernel

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;

void __syncthreads();
// Here all of the block's threads must call it, not only a warp's.
float __shfl_xor_sync(unsigned mask, float value, unsigned apart);
inline void atomicAdd(float* sum, float term) { *sum += term; }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
// NOLINTEND(bugprone-reserved-identifier)

inline uint64_t HostNanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

namespace stand_in {

cudaError_t LaunchGrid(const cudaLaunchConfig_t& config, const void* kernel,
                       std::span<const std::byte> arguments, std::function<void()> thread);

template <typename Arguments>
cudaError_t LaunchKernel(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                         const Arguments& arguments) {
  return LaunchGrid(*config, reinterpret_cast<const void*>(kernel),
                    std::as_bytes(std::span(&arguments, 1)), [=] { kernel(arguments); });
}

}  // namespace stand_in
