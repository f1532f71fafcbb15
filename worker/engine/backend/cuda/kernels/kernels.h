#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "worker/engine/backend/update_rule.h"
#include "worker/engine/graph/integer_function.h"

// The hand-written kernels, one struct of arguments each. All pointers are device memory, and a
// sum's order depends on sizes only. worker/engine/graph/graph.h says what they do.

namespace ddp::engine::cuda {

// Without padding, the tests can tell every pointer in these structs from other bytes.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

struct Array {
  void* data;
  int64_t narrow;  // It holds bfloat16, not float32.
};

// One field of a launch's samples: sample i is row rows[i] of `data`.
struct SampleSource {
  const void* data;
  const int64_t* rows;
  const float* mean;
  const float* deviation;
  int32_t channels;
  int32_t is_bytes;
  float full_scale;
  int32_t size;
};

struct LoadSamples {
  SampleSource source;
  Array x;
  int64_t count;
};

// [outer][length][inner] to [outer][slices][inner]. Slices give a long sum enough blocks.
struct SumSlices {
  Array in;
  Array out;
  int32_t outer, length, inner, slices;
};

// Output j has the taps from starts[j] to starts[j + 1], each a source and a weight.
struct ResampleAxis {
  Array x;
  const float* starts;
  const float* taps;
  Array y;
  int32_t count, in_length, out_length, inner;
};

struct Picks {
  const float* indices;
  int32_t strides[3];
  int32_t picks, length, inner;
};

struct GatherPicks {
  Picks picks;
  Array table;
  Array y;
  int64_t count;
};

// Combines with what the table holds. Each column of the table has kScatterShares threads, which
// divide its rows.
inline constexpr int kScatterShares = 16;
struct ScatterPicks {
  Picks picks;
  Array updates;
  float* table;
  int32_t count;    // Of threads.
  int32_t combine;  // An Fn.
};

struct MapIntegers {
  const float* a;
  const float* b;
  float* y;
  IntegerMap map;
  int32_t count;
};

// A thread for each element counts those that rank before it.
struct RankElements {
  Array x;
  float* indices;
  int64_t count;
  int32_t length, parts, top, largest;
};

struct PoolAxis {
  int32_t in, out, kernel, stride, dilation, pad;
};

// `choice` is the winner's place within the window's reach, or -1 where the ReLU blocked it.
struct PoolWindows {
  Array choice;
  PoolAxis rows, columns;
  int32_t inner;  // The channels if they come last, otherwise 1.
  int32_t lanes;  // Of them, for each thread.
};

struct MaxPool {
  PoolWindows windows;
  Array x, y;
  int32_t count;  // Of threads.
  int32_t relu;
};

struct MaxPoolGradient {
  PoolWindows windows;
  Array dy, dx;
  int64_t count;  // Of threads.
};

struct Add {
  const float* a;
  const float* b;
  float* out;
  int64_t count;
};

// Writes each row's own BatchStats.
struct CrossEntropyRows {
  Array logits;
  const float* labels;
  const float* class_weights;  // May be null.
  float* stats;
  Array gradient;  // May be null, or the logits.
  int32_t rows, pitch;
  int32_t classes, top_k;
  float label_smoothing, ignore_index;
};

// For cuDNN's dropout: a seed, and two words on, where it is aligned too, an offset of 0.
struct WriteSeed {
  const StepValues* step;
  uint64_t* words;
  uint32_t micro_batch, stream;
};

// What the host learns of a launch.
struct Outcome {
  float stats[5];
  float compute_seconds;
  float wait_seconds;
  int32_t whole;  // 0 if a collective was aborted, which leaves garbage in the sums.
};

// Notes the GPU's time in nanoseconds.
struct Stamp {
  uint64_t* clock;
};

// Adds the time since `clock` to `total`, and sets the clock.
struct Lap {
  uint64_t* clock;
  uint64_t* total;
};

// Each thread takes every so many values, and writes a Checksum's two numbers.
struct ChecksumValues {
  const float* values;
  uint64_t* parts;
  int64_t size;
  int64_t count;  // Of threads.
};

// Decides once, for all of the update's threads, whether the sums can be trusted.
struct Conclude {
  const float* stats;
  const int32_t* failed;  // By a round of tokens.
  Outcome* outcome;
  const uint64_t* clocks;  // The launch's start, then the ends of its branches.
  int64_t clock_count;
};

// A block a chunk.
struct SquareChunks {
  const float* stats;
  const UpdateChunk* chunks;
  const float* sums;
  float* squares;
  int64_t chunk_count;
};

struct UpdateChunks {
  SquareChunks gradient;  // Its squares have been summed into the first, if the rule clips.
  const Outcome* outcome;
  const StepValues* step;
  float* weights;
  float* first_moment;
  float* second_moment;
  UpdateRule rule;
};

#pragma GCC diagnostic pop

template <typename Arguments>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream);

}  // namespace ddp::engine::cuda
