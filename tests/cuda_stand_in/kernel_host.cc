#include "tests/cuda_stand_in/kernel_host.h"

#include <sys/mman.h>

#include <cstring>

#include <boost/context/fiber.hpp>

#include "tests/cuda_stand_in/machine.h"

namespace stand_in {
namespace {

constexpr unsigned kMaxThreads = 1024;

// A block's threads are fibers. Each runs to its next barrier before the following one starts,
// so a missing barrier gives a wrong result every time.
using Fiber = boost::context::fiber;

char stacks[kMaxThreads][(1 << 15) + 64];  // Odd, so that they spread over the cache.

struct Stack {
  boost::context::stack_context allocate() const {
    return {sizeof stacks[0], std::end(stacks[thread])};
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
  unsigned thread;
};

Fiber* scheduler = nullptr;
unsigned shuffles[kMaxThreads];  // That each thread has made.

void RunBlock(const std::function<void()>& body) {
  std::vector<Fiber> fibers;
  std::vector<Fiber> schedulers(blockDim.x);
  // Returns whether the thread finished.
  const auto resume = [&](unsigned thread) {
    if (thread == fibers.size()) {
      fibers.emplace_back(std::allocator_arg, Stack{thread}, [&, thread](Fiber&& caller) {
        schedulers[thread] = std::move(caller);
        shuffles[thread] = 0;
        body();
        return std::move(schedulers[thread]);
      });
    }
    threadIdx.x = thread;
    scheduler = &schedulers[thread];
    fibers[thread] = std::move(fibers[thread]).resume();
    scheduler = nullptr;
    return !fibers[thread];
  };
  if (resume(0)) {  // No barrier, so the others need no fibers.
    for (threadIdx.x = 1; threadIdx.x < blockDim.x; ++threadIdx.x) body();
    return;
  }
  for (bool finished = false;; finished = resume(0)) {
    for (unsigned thread = 1; thread < blockDim.x; ++thread) {
      if (resume(thread) != finished) Require(false, "a block's threads reach different barriers");
    }
    if (finished) return;
  }
}

// Any word that is an address in this process is taken for a pointer.
void RequireNoHostPointer(std::span<const std::byte> arguments) {
  constexpr uintptr_t kLowestAddress = uintptr_t{1} << 40;
  for (size_t at = 0; at + sizeof(void*) <= arguments.size(); at += sizeof(void*)) {
    char* pointer = nullptr;
    std::memcpy(&pointer, &arguments[at], sizeof pointer);
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    if (address < kLowestAddress || msync(pointer - address % 4096, 1, MS_ASYNC) != 0) continue;
    const Memory kind = KindOf(pointer, 1);
    Require(kind == Memory::kDevice || kind == Memory::kMapped, "a kernel is given a host pointer");
  }
}

}  // namespace

cudaError_t LaunchGrid(const cudaLaunchConfig_t& config, const void* kernel,
                       std::span<const std::byte> arguments, std::function<void()> thread) {
  Require(config.gridDim.x > 0 && config.blockDim.x > 0 && config.blockDim.x <= kMaxThreads,
          "an invalid grid");
  RequireNoHostPointer(arguments);
  LoadKernel(kernel);
  Enqueue(config.stream, [config, thread = std::move(thread)] {
    blockDim = config.blockDim;
    for (blockIdx.x = config.gridDim.x; blockIdx.x-- > 0;) RunBlock(thread);
  });
  return cudaSuccess;
}

}  // namespace stand_in

void __syncthreads() {  // NOLINT(bugprone-reserved-identifier)
  stand_in::Fiber* scheduler = stand_in::scheduler;
  if (scheduler == nullptr)
    return stand_in::Require(false, "a block's threads reach different barriers");
  *scheduler = std::move(*scheduler).resume();
}

// A thread may offer its next value before its partner has taken this one, so there are two slots.
float __shfl_xor_sync(unsigned /*mask*/, float value,
                      unsigned apart) {  // NOLINT(bugprone-reserved-identifier)
  static float offers[2][stand_in::kMaxThreads];
  const unsigned slot = stand_in::shuffles[threadIdx.x]++ % 2;
  if (apart >= 32 || blockDim.x % 32 != 0) stand_in::Require(false, "a shuffle leaves its warp");
  offers[slot][threadIdx.x] = value;
  __syncthreads();
  return offers[slot][threadIdx.x ^ apart];
}
