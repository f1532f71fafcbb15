#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

#include "worker/device/update_rule.h"
#include "worker/graph/formula.h"

// The hand-written kernels, one struct of arguments each. All pointers are device memory, and no
// kernel uses atomics: a sum's order depends on sizes only. worker/graph/graph.h says what they do.

namespace ddp::cuda {

using Bfloat16 = uint16_t;

// Without padding, the tests can tell every pointer in these structs from other bytes.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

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
  float* x;
  int64_t count;
};

struct Narrow {
  const float* in;
  Bfloat16* out;
  int64_t count;
};

// out = in + bias, then a ReLU if asked. The input is `narrow` if that is set, otherwise `out`.
struct Finish {
  const Bfloat16* narrow;
  const float* bias;  // May be null.
  float* out;
  int32_t count;
  int32_t channels;
  int32_t area;
  int32_t relu;
};

// out[channel] = the sum over samples and positions.
struct SumChannels {
  const float* in;
  float* out;
  int64_t samples;
  int32_t channels;
  int32_t area;
};

struct View {
  int32_t shape[8];
  int32_t strides[8];
  int32_t rank;
  int32_t offset;
};

// A step of a formula, on registers. `word` is the third operand, the tag or the constant's bits.
struct Instruction {
  Fn fn;
  uint8_t out, a, b;
  uint32_t word;
};

struct MapElements {
  const float* inputs[kMostFormulaInputs];
  float* outputs[kMostFormulaInputs];  // Null after the last.
  const StepValues* step;
  int64_t count;
  View views[kMostFormulaInputs];
  Instruction code[kMostFormulaSteps];
  uint8_t results[kMostFormulaInputs];
  int32_t length;
  uint32_t piece;
};

struct PlacePart {
  const float* from;
  float* to;
  View source, target;
  int32_t count;
  int32_t adds;
};

// [outer][length][inner] to [outer][slices][inner]. Slices give a long sum enough blocks.
struct SumSlices {
  const float* in;
  float* out;
  int32_t outer, length, inner, slices;
};

// Output j has the taps from starts[j] to starts[j + 1], each a source and a weight.
struct ResampleAxis {
  const float* x;
  const float* starts;
  const float* taps;
  float* y;
  int32_t count, in_length, out_length, inner;
};

struct Picks {
  const float* indices;
  int32_t strides[3];
  int32_t picks, length, inner;
};

struct GatherPicks {
  Picks picks;
  const float* table;
  float* y;
  int64_t count;
};

// Adds to zeros. Each column of the table has kScatterShares threads, which divide its rows.
inline constexpr int kScatterShares = 16;
struct ScatterPicks {
  Picks picks;
  const float* dy;
  float* dtable;
  int64_t count;  // Of threads.
};

// The forward pass, unless `dy` is set: then `x` is its result.
struct SoftmaxRows {
  const float* x;
  const float* dy;
  float* out;
  int64_t rows;
  int32_t length;
  int32_t logarithm;
};

// What the kernels of a LayerNorm or a BatchNorm share. `dy` is null in the forward pass.
struct Norm {
  const float* x;
  const float* dy;
  const float* scale;
  const float* bias;
  float* moments;
  float* out;  // y or dx.
  int32_t rows, columns;
  int32_t by_rows;  // LayerNorm.
  int32_t centered, relu;
  float epsilon, ceiling;
  int32_t slices;
};

struct LayerNormRows {
  Norm norm;
};

// For each slice of the rows, two sums of each column, as [slice][2][column]: x and its square,
// measured from the first row; or dy and dy times the normalized x.
struct SumNormColumns {
  Norm norm;
  float* sums;
};

struct BatchNormMoments {
  Norm norm;
  const float* sums;
  const float* running_mean;
  const float* running_variance;
  float* mean_change;
  float* variance_change;
  int32_t count;
  float pull;  // The momentum times the samples.
};

struct BatchNormElements {
  Norm norm;
  const float* sums;
  int64_t count;
};

struct PoolAxis {
  int32_t in, out, kernel, stride, dilation, pad;
};

// `choice` is the winning input's position within its channel, or -1 where the ReLU blocked it.
struct MaxPool {
  const float* x;
  float* y;
  int32_t* choice;
  PoolAxis rows, columns;
  int64_t count;  // Of outputs.
  int32_t inner;  // The channels if they come last, otherwise 1.
  int32_t relu;
};

struct MaxPoolGradient {
  const float* dy;
  const int32_t* choice;
  float* dx;
  PoolAxis rows, columns;
  int32_t count;  // Of inputs.
  int32_t inner;
};

struct Add {
  const float* a;
  const float* b;
  float* out;
  int64_t count;
};

// Writes each row's own Totals.
struct CrossEntropyRows {
  const float* logits;
  const float* labels;
  const float* class_weights;  // May be null.
  float* totals;
  float* gradient;  // May be null.
  int64_t rows;
  int32_t classes, top_k;
  float label_smoothing, ignore_index;
};

// What the host learns of a launch.
struct Outcome {
  float totals[5];
  float compute_seconds;
  float wait_seconds;
  int32_t whole;  // 0 if a collective was aborted, which leaves garbage in the sums.
};

// Notes the GPU's time in nanoseconds.
struct Stamp {
  uint64_t* clock;
};

// Decides once, for all of the update's threads, whether the sums can be trusted.
struct Conclude {
  const float* totals;
  const volatile int32_t* aborted;  // In mapped host memory.
  Outcome* outcome;
  const uint64_t* clocks;  // The launch's start, then the ends of its branches.
  int64_t clock_count;
};

// A block a chunk.
struct SquareChunks {
  const float* totals;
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

}  // namespace ddp::cuda
