#pragma once

#include <functional>
#include <vector>

#include "worker/engine/backend/cuda/errors.h"
#include "worker/engine/backend/cuda/fusion/fusion_source.h"
#include "worker/engine/backend/cuda/handles.h"
#include "worker/engine/backend/cuda/kernels/kernels.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine::cuda {

// A stream, with the cuDNN handle that is bound to it.
struct Lane {
  cudaStream_t stream = nullptr;
  cudnnHandle_t cudnn = nullptr;
};

// What is the same for all of a launch's micro-batches.
struct Surroundings {
  void* memory;  // What addresses count from.
  const StepValues* step;
  std::vector<SampleSource> fields;
};

// One node's view of one micro-batch.
struct Frame {
  // Null for kNoValue.
  template <typename T = float>
  T* at(ValueId id) const {
    if (id == kNoValue) return nullptr;
    const Value& value = values[id];
    return reinterpret_cast<T*>((value.storage == Storage::kConstants
                                     ? constants
                                     : command.Base(value.storage).In(surroundings.memory)) +
                                value.offset);
  }
  Array array(ValueId id) const { return {at(id), id != kNoValue && values[id].narrow}; }

  Lane lane;
  const Surroundings& surroundings;
  float* constants;
  const RunProgram& command;
  const std::vector<Value>& values;
};

// Calls are made while a step is captured, not while it runs, so their own cost is no concern.
using Call = std::function<absl::Status(const Frame&)>;

// It can run once its kernels are loaded and the graph's constants are in `constants`.
struct CudaProgram : Program {
  int64_t workspace_bytes() const override { return workspace_size * FloatPtr::kSize; }

  // Calls `after` with the number of each node that has launched something.
  absl::Status Enqueue(const RunProgram& command, const Surroundings& surroundings, Lane lane,
                       const std::function<absl::Status(int64_t)>& after) const;

  Graph graph;
  std::vector<std::vector<Call>> calls;  // By node.
  std::vector<std::shared_ptr<FusedKernel>> kernels;
  // By node. A call moves each of its operands once.
  std::vector<int64_t> bytes_moved;
  int64_t workspace_size = 0;
  DeviceMemory constants;
};

}  // namespace ddp::engine::cuda
