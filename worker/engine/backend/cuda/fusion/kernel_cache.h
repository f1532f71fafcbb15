#pragma once

#include <map>
#include <memory>
#include <span>

#include "worker/engine/backend/cuda/fusion/fusion_source.h"
#include "worker/engine/backend/cuda/handles.h"

namespace ddp::engine::cuda {

// Machine code for some of the kernels.
struct Cubin {
  std::vector<const FusedKernel*> kernels;
  std::string code;
  std::string warnings;  // Among them, of registers spilled to memory.
};

// Compiles each name once, on several cores. It needs no GPU. `architecture` is 90 for sm_90.
absl::StatusOr<std::vector<Cubin>> CompileKernels(std::vector<const FusedKernel*> kernels,
                                                  int architecture);

// The generated kernels that are on the current GPU.
class KernelCache {
 public:
  explicit KernelCache(int architecture) : architecture_(architecture) {}

  // Gives each kernel its function, which lives as long as the cache.
  absl::Status Load(std::span<const std::shared_ptr<FusedKernel>> kernels);

 private:
  int architecture_;
  std::vector<Owned<cudaLibrary_t, cudaLibraryUnload>> libraries_;
  std::map<std::string, cudaKernel_t> functions_;
};

}  // namespace ddp::engine::cuda
