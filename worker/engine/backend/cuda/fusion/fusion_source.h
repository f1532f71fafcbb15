#pragma once

#include <string>
#include <vector>

#include <cuda_runtime_api.h>

#include "worker/engine/backend/cuda/fusion/fusion.h"

namespace ddp::engine::cuda {

// A fusion as CUDA source, with its sizes and strides as constants. The kernel's parameters are the
// step's RandomKey (a pointer), the micro-batch's number (64 bits), and then the buffers.
struct FusedKernel {
  std::string name;    // Equal names mean equal sources.
  std::string source;  // What follows the name.
  std::vector<ValueId> buffers;
  unsigned blocks = 0;
  unsigned threads = 0;
  cudaKernel_t function = nullptr;  // Once it is loaded.
};

FusedKernel SourceOf(const Fusion& fusion);

// What must come before any number of those sources.
extern const char* const kFusionPreamble;

}  // namespace ddp::engine::cuda
