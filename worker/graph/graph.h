#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/range.h"

namespace ddp {

using ValueId = int;
inline constexpr ValueId kNoValue = -1;

enum class Storage {
  kWorkspace,  // A back end places it, in a layout of its choice.
  kWeights,    // At `offset` in the model's flat weight vector.
  kSums,       // At `offset` in the vector that is summed over micro-batches.
};

// A run of floats. Geometry belongs to the nodes, so a reshape is no node at all.
struct Value {
  int64_t size = 0;  // Of one sample, if `per_sample`.
  bool per_sample = true;
  Storage storage = Storage::kWorkspace;
  int64_t offset = 0;
};

// What a back end must have a kernel for. Each line gives inputs -> outputs; "?" may be kNoValue.
enum class Op {
  kLoadSamples,           // -> x
  kConv,                  // x, weight, bias? -> y
  kConvInputGradient,     // dy, weight -> dx
  kConvWeightGradient,    // x, dy -> dweight, dbias?
  kLinear,                // x, weight, bias? -> y
  kLinearInputGradient,   // dy, weight -> dx
  kLinearWeightGradient,  // x, dy -> dweight, dbias?
  kMaxPool,               // x -> y, choice (which tap won, in the back end's own code)
  kMaxPoolGradient,       // dy, choice -> dx
  kRelu,                  // x -> y
  kReluGradient,          // dy, y -> dx
  kAdd,                   // a, b -> a + b
  kCrossEntropy,          // logits -> totals, dlogits? (of the summed loss)
  kCount,
};

// What kCrossEntropy writes, and what the sum over a batch ends with.
struct Totals {
  float loss = 0;
  float correct = 0;
};
inline constexpr int64_t kTotalsSize = sizeof(Totals) / sizeof(float);

// One direction of a sliding window.
struct Axis {
  int64_t in = 1;
  int64_t out = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t pad_after = 0;

  int64_t padded() const { return pad_before + in + pad_after; }
  int64_t reach() const { return (kernel - 1) * dilation + 1; }
  // The input position under a tap. Outside [0, in) lies padding.
  int64_t Source(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - pad_before;
  }
};

// A convolution's or a pooling's geometry, over [channels][rows][columns].
struct Window {
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;
  Axis rows;
  Axis columns;

  int64_t taps() const { return rows.kernel * columns.kernel; }
  int64_t in_area() const { return rows.in * columns.in; }
  int64_t out_area() const { return rows.out * columns.out; }
  int64_t weights() const { return out_channels * (in_channels / groups) * taps(); }
};

// A linear layer's geometry. The weight is [out][in], or [in][out] if `transposed`.
struct Dense {
  int64_t in = 0;
  int64_t out = 0;
  bool transposed = false;
};

struct Node {
  Op op = Op::kCount;
  std::string name;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  Window window;
  Dense dense;
  // kConv, kLinear and kMaxPool may end in a ReLU. kMaxPool's `choice` then carries its mask.
  bool relu = false;
};

// Of the operands of convolutions and matrix products. Weights and sums are always float32.
enum class Precision { kFp32, kTf32, kBf16 };

// The computation on one micro-batch, with every size fixed and the nodes in running order.
struct Graph {
  int64_t samples = 0;
  Precision precision = Precision::kFp32;
  std::vector<Value> values;
  std::vector<Node> nodes;
  ValueId logits = kNoValue;
  // The length of the vector that is summed over micro-batches. It ends with the Totals.
  int64_t sums_size = 0;

  ValueId AddValue(const Value& value) {
    values.push_back(value);
    return static_cast<ValueId>(values.size()) - 1;
  }
  // A new workspace value of the same size.
  ValueId AddValueLike(ValueId other) {
    return AddValue({.size = values[other].size, .per_sample = values[other].per_sample});
  }
  int64_t Floats(ValueId id) const {
    return values[id].size * (values[id].per_sample ? samples : 1);
  }
};

// Multiply-adds of the forward pass, for one sample.
int64_t ForwardMultiplyAdds(const Graph& graph);

// A run of nodes, and the part of the sums that is complete after it.
struct Stage {
  Range nodes;
  Range sums;
};

// Cuts a graph wherever `bucket_floats` more of its sums are complete. The backward pass completes
// them from the end, so they can travel while it goes on.
std::vector<Stage> CutIntoStages(const Graph& graph, int64_t bucket_floats);

}  // namespace ddp
