#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/base/range.h"
#include "worker/engine/graph/fused_expr.h"
#include "worker/engine/graph/integer_function.h"
#include "worker/engine/graph/strided.h"

namespace ddp::engine {

using ValueId = int;
inline constexpr ValueId kNoValue = -1;

enum class Storage {
  kWorkspace,  // A back end places it, in a layout of its choice.
  kWeights,    // At `offset` in the model's flat weight vector.
  kSums,       // At `offset` in the vector that is summed over micro-batches.
  kConstants,  // At `offset` in the graph's constants.
  kPorts,      // At `offset` among what a stage gets from its neighbours, and gives them.
};

// A run of floats, written once. A Tensor says which type they stand for.
struct Value {
  int64_t size = 0;
  Storage storage = Storage::kWorkspace;
  int64_t offset = 0;
  bool narrow = false;  // Stored as bfloat16; see narrow_values.h.
};

// What a back end must have a kernel for. Each line gives inputs -> outputs; "?" may be kNoValue.
enum class Op {
  kLoad,        // -> one field of the samples
  kMap,         // views... -> the formula's results
  kIntegerMap,  // a, b -> y, by one function in exact arithmetic
  kAssemble,    // views... -> y, with each at its target
  kSum,         // x -> y, over the slab's length
  kResample,    // x -> y, along the slab's length
  kGather,      // table, indices -> y; NaN for an index out of range
  kScatter,     // updates, indices -> table; each place combines its updates in order
  kTopK,        // [row][element][part] -> the positions of each row's first elements in rank
  kMatMul,      // [..., rows, depth], [..., depth, columns] -> y; at most one is column-major
  kLinear,      // x, weight, bias? -> y
  kLinearInputGradient,   // dy, weight -> dx
  kLinearWeightGradient,  // x, dy -> dweight, dbias?
  kConv,                  // x, weight, bias? -> y
  kConvInputGradient,     // dy, weight -> dx
  kConvWeightGradient,    // x, dy -> dweight, dbias?
  kMaxPool,               // x -> y, choice (which tap won, in the back end's own code)
  kMaxPoolGradient,       // dy, choice -> dx
  // The rest work on a matrix of slab.outer rows and slab.length columns.
  kSoftmax,            // x -> y
  kSoftmaxGradient,    // dy, y -> dx
  kLayerNorm,          // x, scale?, bias? -> y, moments (mean and 1 / deviation of each row)
  kLayerNormGradient,  // dy, x, moments, scale? -> dx, dscale?, dbias?
  // x, scale, bias, running mean, running variance -> y, moments (the columns' means, then their
  // 1 / deviation), and what the micro-batch adds to the two running statistics, times its samples.
  kBatchNorm,
  kBatchNormGradient,  // dy, x, moments, scale, bias -> dx?, dscale, dbias
  kCrossEntropy,  // logits, labels, class weights? -> statistics, dlogits? (of the summed loss)
  // Only in a graph with `fused_attention`. They work on [batch, head, position, size].
  // k and v may have fewer heads, each for a group of neighbouring ones.
  // q, k, v, masks... -> y, statistics? (the log of the sum of each row's exponentials)
  kAttention,
  // q, k, v, y, dy, statistics?, masks... -> dq, dk?, dv?. If q, k and v make up one value, the
  // first output is that value's whole gradient.
  kAttentionGradient,
  kCount,
};

// What the sum over a batch ends with.
struct BatchStats {
  float loss = 0;
  float weight = 0;  // What the loss and the gradient are divided by.
  float guesses = 0;
  float correct = 0;
  float within_top_k = 0;
};
inline constexpr int64_t kStatsSize = sizeof(BatchStats) / sizeof(float);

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

// A convolution's or a pooling's geometry. Tensors are [batch][channel][row][column] and weights
// [out][in][row][column], unless `channels_last` moves the second axis to the end of both.
struct Window {
  int64_t batch = 0;
  int64_t in_channels = 0;
  int64_t out_channels = 0;
  int64_t groups = 1;
  Axis rows;
  Axis columns;
  bool channels_last = false;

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
  int64_t rows = 0;
};

// A tensor as [outer][length][inner], around the axis that a node works along.
struct Slab {
  int64_t outer = 1;
  int64_t length = 1;
  int64_t inner = 1;
};

// Output j of a resampling is the sum of weight * input[source] over taps[j].
struct Tap {
  int32_t source = 0;
  float weight = 1;
};
using Taps = std::vector<std::vector<Tap>>;

struct NormOptions {
  float epsilon = 0;
  bool centered = true;  // Otherwise kLayerNorm is RMSNorm.
  float momentum = 0;    // PyTorch's.
};

struct CrossEntropyOptions {
  float label_smoothing = 0;
  float ignore_index = -100;
  int32_t top_k = 5;
};

// softmax(q k^T * scale) v
struct AttentionOptions {
  float scale = 1;
  bool causal = false;  // No position sees a later one.
  // Only for cuDNN: the chance that dropout keeps a share.
  float keep = 1;
  int random_stream = 0;

  bool operator==(const AttentionOptions&) const = default;
};

// Which attention a back end has kernels for.
enum class FusedAttention {
  kNone,
  kCudnn,  // In bf16, with aligned rows. Its one mask is a bias.
  kAny,    // With formulas around the softmax. It keeps no statistics.
};

struct Node {
  Op op = Op::kCount;
  std::string name;
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  // In the backward pass, the first output of the node whose gradient it works on.
  ValueId origin = kNoValue;
  // How kMap, kAssemble and kMatMul read each input. Those of a kMap have one shape, and its
  // outputs follow their order. kGather's and kScatter's only one is the indices', as
  // [outer, picks, inner]. Attention has one for each tensor but the statistics: here for those
  // that it reads, and in `targets` for those that it writes.
  std::vector<Strided> views;
  std::vector<Strided> targets;
  bool overlapping = false;  // kAssemble starts from zeros and adds, in order.
  int field = 0;
  FusedExpr expr;
  IntegerMap integers;
  Window window;
  Dense dense;
  Slab slab;
  Fn combine = Fn::kAdd;  // Of kScatter, which starts from its NeutralOf.
  bool largest = true;    // Of kTopK.
  std::shared_ptr<const Taps> taps;
  NormOptions norm;
  CrossEntropyOptions loss;
  AttentionOptions attention;
  // Attention's formulas before and after its softmax, such as a mask and dropout. Either may have
  // no steps. Input 0 is the score or the share, and the others are the node's masks.
  FusedExpr on_scores;
  FusedExpr on_shares;
  bool logarithm = false;  // Of a softmax.
  // kConv, kLinear, kMaxPool and kBatchNorm may end in a ReLU. kMaxPool's `choice` then carries
  // its mask, and kBatchNormGradient recomputes it.
  bool relu = false;
  float ceiling = std::numeric_limits<float>::infinity();  // Of kBatchNorm's ReLU.
};

// Of the operands of convolutions and matrix products. Weights and sums are always float32.
enum class Precision { kFp32, kTf32, kBf16 };

// Just below a half, so that no usual rate ties with it, and so that 1 minus it is much the same.
inline constexpr float kFixedDraw = 0.5F - 0x1p-20F;

struct Graph;
using NodeTest = bool (*)(const Graph&, const Node&);

// The computation on one micro-batch, with every size fixed and the nodes in running order.
struct Graph {
  ValueId AddValue(const Value& value) {
    values.push_back(value);
    return static_cast<ValueId>(values.size()) - 1;
  }
  ValueId AddConstants(const std::vector<float>& numbers);

  // Whether a kMap reads all of an input's value, in the order in which it writes.
  bool ReadsFlat(const Node& node, size_t input) const {
    return node.views[input].IsAllOf(values[node.inputs[input]].size);
  }
  // Whether a node's output could take the memory of its input, which no other node reads.
  bool MayOverwrite(ValueId input, ValueId output) const;
  // The nodes after which this part of the sums is complete, given that the parts behind it
  // were done before. The backward pass completes them from the end.
  Range NodesFor(Range sums) const;

  int64_t samples = 0;
  Precision precision = Precision::kFp32;
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<float> constants;
  // The length of the vector that is summed over micro-batches. It ends with the BatchStats.
  int64_t sums_size = 0;
  // Only in a stage's graph, whose two passes run apart.
  std::optional<int64_t> first_backward_node;

  // While it is built.
  std::string naming;         // What new nodes are called.
  ValueId origin = kNoValue;  // And theirs.
  std::map<std::shared_ptr<const std::vector<double>>, ValueId> placed;
  // The fields that serve as indices, and the size of the smallest table that each looks into.
  std::map<int, int64_t> index_limits;
  // The values that are a loss's mean, each with the one that it was divided by.
  std::map<ValueId, ValueId> divisors;
  int random_streams = 0;
  std::optional<float> fixed_draw;  // Stands for every random number, to compare with PyTorch.
  FusedAttention fused_attention = FusedAttention::kNone;
  // The nodes that the back end computes in float32 whatever the precision. Null is none.
  NodeTest stays_float32 = nullptr;
};

inline float NeutralOf(Fn fn) {
  return fn == Fn::kMax ? -INFINITY : fn == Fn::kMin ? INFINITY : fn == Fn::kMul ? 1.0F : 0.0F;
}

// As a profile has it.
const char* NameOf(Op op);

// Of the convolutions and matrix products, on the whole micro-batch.
int64_t MultiplyAdds(const Node& node);
int64_t MultiplyAdds(const Graph& graph);

}  // namespace ddp::engine
