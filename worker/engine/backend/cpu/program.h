#pragma once

#include <functional>
#include <span>
#include <vector>

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine::cpu {

// One run of a program, with a RunProgram's addresses as pointers.
struct MicroBatch {
  float* Base(Storage storage) const {
    if (storage == Storage::kPorts) return ports;
    if (storage == Storage::kWeights) return weights;
    return storage == Storage::kSums ? sums : workspace;
  }

  float* weights = nullptr;
  float* packed = nullptr;  // May be null.
  float* workspace = nullptr;
  float* ports = nullptr;
  float* sums = nullptr;
  Siblings siblings;
  Direction direction = Direction::kBoth;
  const Table* table = nullptr;
  std::span<const int64_t> samples;
  RandomKey key = {};
  double* load_seconds = nullptr;
  Profile* profile = nullptr;
};

// What a kernel call is told besides its buffers.
struct Context {
  const Table* table = nullptr;
  // Those of this turn of the call's loop.
  std::span<const int64_t> samples;
  int64_t first_sample = 0;  // Within the micro-batch.
  int64_t band = 0;
  bool first_turn = true;
  bool last_turn = true;
  Siblings siblings;  // Only in the last turn.
  RandomKey key = {};
  double* load_seconds = nullptr;
};

// Where a buffer is.
struct Place {
  Storage storage = Storage::kWorkspace;
  int64_t offset = 0;  // In floats. The other distances are in elements.
  bool narrow = false;
  bool packed = false;       // Among the packed weights, whatever `storage` says.
  int64_t sample_pitch = 0;  // How far it moves on with each sample. 0 if all turns share it.
  std::vector<Range> bands;  // If each turn sees only a part of its sample.
};

inline constexpr int kNoBuffer = -1;
inline constexpr size_t kMaxBuffersACall = 2 * size_t{kMaxExprInputs};

struct Call {
  std::function<void(const Context&, const Elements* buffers)> kernel;
  std::vector<int> buffers;
  std::string name;
  double flops_a_sample = 0;
};

// Calls that run in order, in `bands` turns for every `width` samples.
struct Segment {
  int64_t width = 0;
  int64_t bands = 1;
  bool backward = false;  // Only in a stage's program.
  std::vector<Call> calls;
  std::vector<int> streamed;  // The buffers of which each turn touches new memory.
};

// Brings a weight into the form that a kernel reads fastest, in one of several parts.
struct Packer {
  using Pack = std::function<void(const float* weight, int part, int parts, float* packed)>;

  int64_t weight = 0;  // Offsets.
  int64_t packed = 0;
  Pack pack;
};

struct CpuProgram : Program {
  int64_t workspace_bytes() const override { return workspace_floats * FloatPtr::kSize; }
  int64_t packed_bytes() const override { return packed_floats * FloatPtr::kSize; }

  void Pack(const PackWeights& command, void* memory) const;
  void Run(const MicroBatch& batch) const;

  int64_t samples = 0;
  std::vector<Segment> segments;
  std::vector<Place> places;
  std::vector<float> constants;
  std::vector<Packer> packers;
  std::vector<Range> plain_sums;  // Those that no kernel adds to the siblings by itself.
  int64_t workspace_floats = 0;
  int64_t packed_floats = 0;
};

}  // namespace ddp::engine::cpu
