#include "worker/engine/graph/layers.h"

#include "common/base/text.h"

namespace ddp::engine {
namespace {

constexpr int64_t kFewChannels = 16;
constexpr int64_t kLargestPaddedSample = std::numeric_limits<int32_t>::max() / 16;

void RequireFit(bool fits, const Tensor& x, const Tensor& weight) {
  Require(fits, "its input of the shape ", FormatShape(x.shape()),
          " does not fit its weight of the shape ", FormatShape(weight.shape()),
          ". Check the layer's size against the data's shape.");
}

ValueId PackedRow(Graph& graph, const MaybeTensor& row, int64_t size) {
  return row ? Packed(graph, Reshape(*row, {size})) : kNoValue;
}

// The CPU runs narrow layers with the samples in its vector lanes, so it wants enough of those.
bool HasSamplesForLanes(const Graph& graph, int64_t batch) {
  return batch == graph.samples && batch > 4;
}

Shape OrderOf(const Window& window) { return window.channels_last ? kChannelsLast : Sequence(4); }

Window Checked(const Window& window) {
  Require(std::max(Volume({window.in_channels, window.rows.padded(), window.columns.padded()}),
                   Volume({window.out_area(), window.taps()})) <= kLargestPaddedSample,
          "its padded input or its windows hold more than ", WithCommas(kLargestPaddedSample),
          " values a sample. Use smaller ones.");
  return window;
}

Window ConvWindow(const Graph& graph, const Tensor& x, const Tensor& weight, int64_t groups,
                  const Axis& rows, const Axis& columns) {
  const bool narrow = IsNarrow(weight.shape(), groups) && HasSamplesForLanes(graph, x.shape()[0]);
  return Checked({x.shape()[0], Volume({weight.shape()[1], groups}), weight.shape()[0], groups,
                  rows, columns, !narrow});
}

Strided OutputOf(const Window& window) {
  return Strided::InOrder({window.batch, window.out_channels, window.rows.out, window.columns.out},
                          OrderOf(window));
}

// Kernels want each matrix's rows or columns without gaps.
Tensor AsMatrices(Graph& graph, const Tensor& x, bool allow_columns) {
  const Strided& at = x.at;
  if (at.HasRows() || (allow_columns && MoveAxis(x, -1, -2).at.HasRows())) return Placed(graph, x);
  return {graph, Packed(graph, x), Strided::Contiguous(x.shape())};
}

Tensor Linear(Graph& graph, const Tensor& x, const Tensor& weight) {
  const Shape weight_order = weight.at.MemoryOrder();
  const int64_t in = weight.shape()[0];
  // Rows may come in any order, such as [position][sample].
  Shape order = x.at.MemoryOrder();
  std::erase(order, x.rank() - 1);
  order.push_back(x.rank() - 1);
  Shape shape = x.shape();
  shape.back() = weight.shape()[1];
  const Node node = {
      .op = Op::kLinear,
      .inputs = {Packed(graph, x, order), Packed(graph, weight, weight_order), kNoValue},
      .dense = {in, shape.back(), weight_order[0] == 0, x.size() / in}};
  return Emit(graph, node, Strided::InOrder(shape, order));
}

}  // namespace

Tensor Load(Graph& graph, int field, Shape sample_shape, Element type) {
  sample_shape.insert(sample_shape.begin(), graph.samples);
  Tensor x = Emit(graph, {.op = Op::kLoad, .name = "input", .field = field},
                  Strided::Contiguous(sample_shape));
  x.field = field;
  return x.As(type);
}

Tensor MatMul(Graph& graph, const Tensor& a, const Tensor& b) {
  RequireFit(a.rank() > 0 && b.rank() > 0 && a.size() > 0 && b.size() > 0 &&
                 a.shape().back() == b.shape()[std::max<int64_t>(b.rank() - 2, 0)],
             a, b);
  if (a.rank() == 1 || b.rank() == 1) {
    const Tensor y = b.rank() == 1 ? MatMul(graph, Reshape(a, {a.size() / b.size(), b.size()}),
                                            Reshape(b, {b.size(), 1}))
                                   : MatMul(graph, Reshape(a, {1, a.size()}), b);
    Shape shape = b.rank() == 1 ? a.shape() : b.shape();
    shape.erase(shape.end() - (b.rank() == 1 ? 1 : 2));
    return Reshape(y, shape);
  }
  if (b.rank() == 2) return Linear(graph, a, b);
  const Shape batch = BroadcastShape({a.shape().begin(), a.shape().end() - 2},
                                     {b.shape().begin(), b.shape().end() - 2});
  Node node = {.op = Op::kMatMul};
  for (const Tensor* operand : {&a, &b}) {
    Shape shape = batch;
    shape.insert(shape.end(), operand->shape().end() - 2, operand->shape().end());
    const bool allow_columns = operand == &b || b.at.HasRows();
    const Tensor matrices = Broadcast(AsMatrices(graph, *operand, allow_columns), shape);
    node.inputs.push_back(matrices.value);
    node.views.push_back(matrices.at);
  }
  Shape shape = node.views[0].shape;
  shape.back() = b.shape().back();
  return Emit(graph, node, Strided::Contiguous(shape));
}

bool IsNarrow(const Shape& weight, int64_t groups) {
  constexpr int64_t kMaxWeights = 16384;  // Their partial sums should stay in the cache.
  return groups == 1 && weight[0] <= kFewChannels && weight[1] < kFewChannels &&
         Volume(weight) <= kMaxWeights;
}

Tensor Conv(Graph& graph, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
            int64_t groups, const Axis& rows, const Axis& columns) {
  RequireFit(groups >= 1 && Volume({weight.shape()[1], groups}) == x.shape()[1] &&
                 weight.shape()[0] % groups == 0,
             x, weight);
  const Window window = ConvWindow(graph, x, weight, groups, rows, columns);
  const Node node = {
      .op = Op::kConv,
      .inputs = {Packed(graph, x, OrderOf(window)), Packed(graph, weight, OrderOf(window)),
                 PackedRow(graph, bias, window.out_channels)},
      .window = window};
  return Emit(graph, node, OutputOf(window));
}

Tensor ConvTranspose(Graph& graph, const Tensor& x, const Tensor& weight, int64_t groups,
                     const Axis& rows, const Axis& columns) {
  RequireFit(groups >= 1 && weight.shape()[0] == x.shape()[1] && weight.shape()[0] % groups == 0, x,
             weight);
  const Window window = ConvWindow(graph, x, weight, groups, rows, columns);
  const Shape order = OrderOf(window);
  const Node node = {.op = Op::kConvInputGradient,
                     .inputs = {Packed(graph, x, order), Packed(graph, weight, order)},
                     .window = window};
  return Emit(graph, node,
              Strided::InOrder({window.batch, window.in_channels, rows.in, columns.in}, order));
}

Tensor MaxPool(Graph& graph, const Tensor& x, const Axis& rows, const Axis& columns) {
  const int64_t channels = x.shape()[1];
  const bool narrow =
      channels <= kFewChannels && x.at.IsAllOf(x.size()) && HasSamplesForLanes(graph, x.shape()[0]);
  const Window window = Checked({x.shape()[0], channels, channels, 1, rows, columns, !narrow});
  const Strided output = OutputOf(window);
  const Node node = {
      .op = Op::kMaxPool, .inputs = {Packed(graph, x, OrderOf(window))}, .window = window};
  return {graph, Emit(graph, node, {output.size(), output.size()})[0], output};
}

Tensor Softmax(Graph& graph, const Tensor& x, int64_t axis, bool logarithm) {
  Shape order = x.at.MemoryOrder();
  std::erase(order, axis);
  order.push_back(axis);
  const ValueId input = Packed(graph, x, order);
  const Slab slab = {x.size() / x.shape()[axis], x.shape()[axis]};
  return Emit(graph, {.op = Op::kSoftmax, .inputs = {input}, .slab = slab, .logarithm = logarithm},
              Strided::InOrder(x.shape(), order));
}

Tensor LayerNorm(Graph& graph, const Tensor& x, int64_t first_axis, const MaybeTensor& scale,
                 const MaybeTensor& bias, NormOptions options) {
  const Shape row(x.shape().begin() + first_axis, x.shape().end());
  const auto is_row = [&](const MaybeTensor& given) { return !given || given->shape() == row; };
  if (!is_row(scale) || !is_row(bias)) {
    return LayerNorm(graph, x, first_axis, {}, {}, options) * scale.value_or(1) + bias.value_or(0);
  }
  const int64_t length = Volume(row);
  const ValueId input = Packed(graph, x);
  const Node node = {
      .op = Op::kLayerNorm,
      .inputs = {input, PackedRow(graph, scale, length), PackedRow(graph, bias, length)},
      .slab = {x.size() / length, length},
      .norm = options};
  return {graph, Emit(graph, node, {x.size(), 2 * node.slab.outer})[0],
          Strided::Contiguous(x.shape())};
}

Tensor BatchNorm(Graph& graph, const Tensor& x, const std::vector<Tensor>& per_channel,
                 NormOptions options) {
  Shape order = Sequence(x.rank());
  std::erase(order, 1);
  order.push_back(1);
  const int64_t channels = x.shape()[1];
  Node node = {.op = Op::kBatchNorm, .inputs = {Packed(graph, x, order)}, .norm = options};
  node.slab = {x.size() / channels, channels};
  for (const Tensor& row : per_channel) node.inputs.push_back(PackedRow(graph, row, channels));
  return {graph, Emit(graph, node, {x.size(), 2 * channels, channels, channels})[0],
          Strided::InOrder(x.shape(), order)};
}

Tensor PerChannel(const Tensor& x, int64_t rank) {
  Require(rank >= 2, "its input needs a batch axis and a channel axis.");
  Shape shape(rank - 1, 1);
  shape[0] = x.size();
  return Reshape(x, shape);
}

}  // namespace ddp::engine
