#pragma once

#include <functional>
#include <span>
#include <vector>

#include "worker/device/device.h"

namespace ddp::cpu {

// What a kernel call is told besides its buffers.
struct Context {
  const Table* table = nullptr;
  // The group's samples in a call for each group, otherwise the micro-batch's.
  std::span<const int64_t> samples;
  int64_t first_sample = 0;  // Within the micro-batch.
  bool first_group = true;
  bool last_group = true;
  RandomKey key = {};
  double* load_seconds = nullptr;
};

// Where a buffer is.
struct Place {
  Storage storage = Storage::kWorkspace;
  int64_t offset = 0;
  int64_t group_pitch = 0;  // From one group's part to the next. 0 if they share it.
};

inline constexpr int kNoBuffer = -1;
inline constexpr size_t kMostBuffersACall = 2 * size_t{kMostFormulaInputs};

struct Call {
  std::function<void(const Context&, float* const* buffers)> kernel;
  std::vector<int> buffers;
};

// Calls that run in order: once, or once for each group of samples.
struct Segment {
  bool for_each_group = false;
  bool backward = false;  // Only in a stage's program.
  std::vector<Call> calls;
};

class CpuProgram : public Program {
 public:
  CpuProgram(int64_t samples, std::vector<Segment> segments, std::vector<Place> places,
             int64_t workspace_floats, std::vector<float> constants);

  int64_t workspace_floats() const override { return workspace_floats_; }

  // `memory` is what the command's addresses count from; `samples` are the whole launch's.
  void Run(const RunProgram& command, float* memory, const Table& table,
           std::span<const int64_t> samples, RandomKey key, double& load_seconds) const;

 private:
  int64_t samples_;
  int64_t lanes_;
  std::vector<Segment> segments_;
  std::vector<Place> places_;
  int64_t workspace_floats_;
  std::vector<float> constants_;
};

}  // namespace ddp::cpu
