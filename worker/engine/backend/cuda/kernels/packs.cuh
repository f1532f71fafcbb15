#pragma once

// Vector loads and stores in either stored type, and sums among a block's threads. The hand-written
// kernels and the generated ones share this file, so it includes nothing.
namespace ddp::engine::cuda {

constexpr unsigned kWarp = 32;

// Neighbouring elements, which one thread computes in float32. Eight bfloat16 fill the widest load.
template <int kLanes>
struct Pack {
  __device__ float& operator[](int lane) { return lanes[lane]; }
  __device__ float operator[](int lane) const { return lanes[lane]; }
  float lanes[kLanes];
};

struct alignas(16) Words {
  unsigned at[4];
};

// Two bfloat16, each rounded to nearest with ties to even.
__device__ inline unsigned NarrowPair(float low, float high) {
#ifdef __CUDA_ARCH__
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto narrow = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

__device__ inline float RoundToBfloat16(float value) {
  return __uint_as_float(NarrowPair(0, value));
}

// `narrow` says that `data` is bfloat16. `index` is a multiple of the lanes, which are 1 or 8.
template <int kLanes>
__device__ Pack<kLanes> Load(const void* data, bool narrow, unsigned index) {
  const auto* halves = static_cast<const unsigned short*>(data) + index;
  const auto* floats = static_cast<const float*>(data) + index;
  if constexpr (kLanes == 1) {
    return {narrow ? __uint_as_float(unsigned{*halves} << 16) : *floats};
  } else {
    // Without a branch, several loads can be in flight.
    const auto* words =
        narrow ? reinterpret_cast<const Words*>(halves) : reinterpret_cast<const Words*>(floats);
    const Words first = words[0];
    const Words second = words[narrow ? 0 : 1];
    Pack<kLanes> pack;
    for (int k = 0; k < kLanes; ++k) {
      const unsigned half = k % 2 == 0 ? first.at[k / 2] << 16 : first.at[k / 2] & 0xffff0000;
      pack[k] = __uint_as_float(narrow ? half : k < 4 ? first.at[k % 4] : second.at[k % 4]);
    }
    return pack;
  }
}

template <int kLanes>
__device__ void Store(void* data, bool narrow, unsigned index, const Pack<kLanes>& pack) {
  auto* halves = static_cast<unsigned short*>(data) + index;
  auto* floats = static_cast<float*>(data) + index;
  if constexpr (kLanes == 1) {
    if (narrow) *halves = static_cast<unsigned short>(NarrowPair(pack[0], 0));
    if (!narrow) *floats = pack[0];
  } else if (narrow) {
    Words words;
    for (int k = 0; k < 4; ++k) words.at[k] = NarrowPair(pack[2 * k], pack[2 * k + 1]);
    *reinterpret_cast<Words*>(halves) = words;
  } else {
    for (int half = 0; half < 2; ++half) {
      Words words;
      for (int k = 0; k < 4; ++k) words.at[k] = __float_as_uint(pack[4 * half + k]);
      reinterpret_cast<Words*>(floats)[half] = words;
    }
  }
}

struct Plus {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// It passes over NaN, which a sum of exponentials then shows.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines, in a fixed order, the packs of kCount threads that lie kStride apart, and gives each of
// them the result. All kThreads of the block must call it.
template <unsigned kThreads, unsigned kStride, unsigned kCount, int kLanes, typename Combine>
__device__ Pack<kLanes> Reduce(Pack<kLanes> pack, Combine combine) {
  constexpr unsigned kRoom = kWarp % kStride == 0 ? kWarp / kStride : 1;
  constexpr unsigned kInWarp = kCount < kRoom ? kCount : kRoom;
  static_assert(kRoom % kInWarp == 0 && kCount % kInWarp == 0);
  for (unsigned apart = kStride; apart < kInWarp * kStride; apart *= 2) {
    for (int k = 0; k < kLanes; ++k)
      pack[k] = combine(pack[k], __shfl_xor_sync(0xffffffff, pack[k], apart));
  }
  if constexpr (kInWarp < kCount) {
    __shared__ float shared[kLanes][kThreads];
    for (int k = 0; k < kLanes; ++k) shared[k][threadIdx.x] = pack[k];
    __syncthreads();
    const unsigned first = threadIdx.x - threadIdx.x % (kStride * kCount) + threadIdx.x % kStride;
    for (int k = 0; k < kLanes; ++k) {
      pack[k] = shared[k][first];
      for (unsigned other = kInWarp; other < kCount; other += kInWarp)
        pack[k] = combine(pack[k], shared[k][first + other * kStride]);
    }
    __syncthreads();  // The next call uses the same array.
  }
  return pack;
}

}  // namespace ddp::engine::cuda
