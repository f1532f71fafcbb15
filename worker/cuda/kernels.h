#pragma once

#include <cstdint>

#include <cuda_runtime_api.h>

// The hand-written kernels, one struct of arguments each. All pointers are device memory, tensors
// are [sample][channel][position], and no kernel uses atomics: a sum's order depends on sizes only.

namespace ddp::cuda {

using Bfloat16 = uint16_t;

// Without padding, the tests can tell every pointer in these structs from other bytes.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

// Where a launch's samples are: sample i is row rows[i] of `inputs` and `labels`.
struct SampleSource {
  const void* inputs;
  const int32_t* labels;
  const int64_t* rows;
  const float* mean;
  const float* deviation;
  int32_t channels;
  int32_t is_bytes;
};

struct LoadSamples {
  SampleSource source;
  float* x;
  int32_t count;
  int32_t sample_size;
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

struct PoolAxis {
  int32_t in, out, kernel, stride, dilation, pad;
};

// `choice` is the winning input's position within its channel, or -1 where the ReLU blocked it.
struct MaxPool {
  const float* x;
  float* y;
  int32_t* choice;
  PoolAxis rows, columns;
  int32_t count;  // Of outputs.
  int32_t relu;
};

struct MaxPoolGradient {
  const float* dy;
  const int32_t* choice;
  float* dx;
  PoolAxis rows, columns;
  int64_t count;  // Of inputs.
};

struct ReluGradient {
  const float* dy;
  const float* y;
  float* dx;
  int64_t count;
};

struct Add {
  const float* a;
  const float* b;
  float* out;
  int64_t count;
};

// Writes each sample's loss and whether it was right, as scores[sample][2].
struct CrossEntropy {
  SampleSource source;
  const float* logits;
  float* scores;
  float* gradient;  // May be null.
  int32_t samples;
  int32_t classes;
};

// What the host learns of a launch.
struct Outcome {
  float loss;
  float correct;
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

struct Sgd {
  const Outcome* outcome;
  const float* sums;
  float* weights;
  float* velocity;
  int32_t count;
  int32_t nesterov;
  float samples;
  float learning_rate;
  float momentum;
  float weight_decay;
};

#pragma GCC diagnostic pop

template <typename Arguments>
cudaError_t Launch(const Arguments& arguments, cudaStream_t stream);

}  // namespace ddp::cuda
