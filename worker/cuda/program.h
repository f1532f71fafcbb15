#pragma once

#include <functional>
#include <vector>

#include "worker/cuda/errors.h"
#include "worker/cuda/handles.h"
#include "worker/cuda/kernels.h"
#include "worker/device/device.h"

namespace ddp::cuda {

// A stream, with the cuDNN handle that is bound to it.
struct Lane {
  cudaStream_t stream = nullptr;
  cudnnHandle_t cudnn = nullptr;
};

// What is the same for all of a launch's micro-batches.
struct Surroundings {
  float* memory;  // What addresses count from.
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
                                     : surroundings.memory + command.Base(value.storage)) +
                                value.offset);
  }

  Lane lane;
  const Surroundings& surroundings;
  float* constants;
  const RunProgram& command;
  const std::vector<Value>& values;
};

// Calls are made while a step is captured, not while it runs, so their own cost is no concern.
using Call = std::function<absl::Status(const Frame&)>;

class CudaProgram : public Program {
 public:
  explicit CudaProgram(Graph graph) : graph_(std::move(graph)), calls_(graph_.nodes.size()) {}

  const Graph& graph() const { return graph_; }

  // To build it, add each node's scratch and calls, and then plan its memory.
  ValueId AddScratch(size_t node, int64_t bytes);
  void AddCall(size_t node, Call call) { calls_[node].push_back(std::move(call)); }
  ValueId AddConstants(const std::vector<float>& numbers) { return graph_.AddConstants(numbers); }
  void PlanWorkspace();
  // Last, the graph's constants go here.
  DeviceMemory& constants() { return constants_; }

  int64_t workspace_floats() const override { return workspace_floats_; }

  absl::Status Enqueue(const RunProgram& command, const Surroundings& surroundings,
                       Lane lane) const;

 private:
  Graph graph_;
  std::vector<std::vector<Call>> calls_;
  std::vector<std::pair<ValueId, int64_t>> scratch_nodes_;
  int64_t workspace_floats_ = 0;
  DeviceMemory constants_;
};

}  // namespace ddp::cuda
