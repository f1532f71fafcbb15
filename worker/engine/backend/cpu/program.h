#pragma once

#include <functional>
#include <span>
#include <vector>

#include "worker/engine/backend/device.h"

namespace ddp::engine::cpu {

// What a kernel call is told besides its buffers.
struct Context {
  const Table* table = nullptr;
  // Those of this turn of the call's loop.
  std::span<const int64_t> samples;
  int64_t first_sample = 0;  // Within the micro-batch.
  bool first_turn = true;
  bool last_turn = true;
  RandomKey key = {};
  double* load_seconds = nullptr;
};

// Where a buffer is.
struct Place {
  Storage storage = Storage::kWorkspace;
  int64_t offset = 0;
  int64_t sample_pitch = 0;  // How far it moves on with each sample. 0 if all turns share it.
};

inline constexpr int kNoBuffer = -1;
inline constexpr size_t kMaxBuffersACall = 2 * size_t{kMaxExprInputs};

struct Call {
  std::function<void(const Context&, float* const* buffers)> kernel;
  std::vector<int> buffers;
  std::string name;
  double flops_a_sample = 0;
};

// Calls that run in order, in one turn for every `width` samples.
struct Segment {
  int64_t width = 0;
  bool backward = false;  // Only in a stage's program.
  std::vector<Call> calls;
};

class CpuProgram : public Program {
 public:
  CpuProgram(int64_t samples, std::vector<Segment> segments, std::vector<Place> places,
             int64_t workspace_floats, std::vector<float> constants);

  int64_t workspace_bytes() const override { return workspace_floats_ * FloatPtr::kSize; }

  // `memory` is what the command's addresses count from; `samples` are the whole launch's.
  void Run(const RunProgram& command, void* memory, const Table& table,
           std::span<const int64_t> samples, RandomKey key, double& load_seconds,
           Profile* profile) const;

 private:
  int64_t samples_;
  std::vector<Segment> segments_;
  std::vector<Place> places_;
  int64_t workspace_floats_;
  std::vector<float> constants_;
};

}  // namespace ddp::engine::cpu
