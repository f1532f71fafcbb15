// Import rules for the operators that compute.

#include <algorithm>

#include "common/text.h"
#include "worker/graph/onnx/importer.h"

namespace ddp {
namespace {

constexpr int64_t kLargestWindowSetting = 1 << 16;
constexpr int64_t kLargestPaddedSample = std::numeric_limits<int32_t>::max() / 16;

bool AllWithin(const std::vector<int64_t>& values, size_t count, int64_t least) {
  return values.size() == count && std::all_of(values.begin(), values.end(), [&](int64_t value) {
           return least <= value && value <= kLargestWindowSetting;
         });
}

// Sets `out`, and the padding where ONNX leaves it to be worked out.
absl::Status Slide(Axis& axis, const std::string& auto_pad, bool ceil_mode) {
  if (auto_pad.starts_with("SAME")) {
    const int64_t covered = (DivideUp(axis.in, axis.stride) - 1) * axis.stride + axis.reach();
    const int64_t padding = std::max<int64_t>(covered - axis.in, 0);
    axis.pad_before = (padding + (auto_pad == "SAME_LOWER" ? 1 : 0)) / 2;
    axis.pad_after = padding - axis.pad_before;
  }
  const int64_t slack = axis.padded() - axis.reach() + (ceil_mode ? axis.stride - 1 : 0);
  if (slack < 0) {
    return BadInput("its window of ", axis.reach(), " is larger than its input of ", axis.padded(),
                    ". Use larger samples, a smaller kernel or padding.");
  }
  axis.out = slack / axis.stride + 1;
  if (ceil_mode && axis.Source(axis.out - 1, 0) >= axis.in) --axis.out;
  return absl::OkStatus();
}

// A one-dimensional window is a two-dimensional one with a single row.
absl::StatusOr<Window> ReadWindow(const Importer& in, const Shape& input, const Shape& kernel) {
  if (input.size() != 3 && input.size() != 4) {
    return BadInput("its input has the shape ", FormatShape(input),
                    "; only 1-D and 2-D windows over [batch, channels, ...] are supported.");
  }
  const size_t rank = input.size() - 2;
  const Shape strides = in.Ints("strides", Shape(rank, 1));
  const Shape dilations = in.Ints("dilations", Shape(rank, 1));
  const Shape pads = in.Ints("pads", Shape(2 * rank, 0));
  if (!AllWithin(kernel, rank, 1) || !AllWithin(strides, rank, 1) ||
      !AllWithin(dilations, rank, 1) || !AllWithin(pads, 2 * rank, 0)) {
    return BadInput("its kernel, strides, dilations or pads are invalid, or above ",
                    WithCommas(kLargestWindowSetting), ". Export the model again.");
  }
  const onnx::AttributeProto* auto_pad = in.Attribute("auto_pad");
  Window window{.in_channels = input[1], .out_channels = input[1]};
  for (size_t i = 0; i < rank; ++i) {
    Axis& axis = i + 1 == rank ? window.columns : window.rows;
    axis = {input[2 + i], 0, kernel[i], strides[i], dilations[i], pads[i], pads[rank + i]};
    DDP_RETURN_IF_ERROR(
        Slide(axis, auto_pad == nullptr ? "" : auto_pad->s(), in.Int("ceil_mode", 0) != 0));
  }
  if (std::max(Volume({input[1], window.rows.padded(), window.columns.padded()}),
               Volume({window.out_area(), window.taps()})) > kLargestPaddedSample) {
    return BadInput("its padded input or its windows hold more than ",
                    WithCommas(kLargestPaddedSample), " values a sample. Use smaller ones.");
  }
  return window;
}

Shape OutputShape(const Shape& input, const Window& window) {
  if (input.size() == 3) return {input[0], window.out_channels, window.columns.out};
  return {input[0], window.out_channels, window.rows.out, window.columns.out};
}

absl::StatusOr<ValueId> ReadBias(const Importer& in, int64_t outputs) {
  if (!in.HasInput(2)) return kNoValue;
  DDP_ASSIGN_OR_RETURN(const Tensor bias, in.Input(2, Tensor::kWeight));
  if (bias.shape != Shape{outputs} && bias.shape != Shape{1, outputs}) {
    return BadInput("its bias has the shape ", FormatShape(bias.shape), ", not [", outputs, "].");
  }
  return bias.value;
}

absl::Status Mismatch(const Tensor& x, const Tensor& weight) {
  return BadInput("its input of the shape ", FormatShape(x.shape),
                  " does not fit its weight of the shape ", FormatShape(weight.shape),
                  ". Check the layer's size against the data's shape.");
}

absl::StatusOr<Tensor> Conv(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0, Tensor::kActivation));
  DDP_ASSIGN_OR_RETURN(const Tensor weight, in.Input(1, Tensor::kWeight));
  const int64_t groups = in.Int("group", 1);
  if (x.shape.size() < 3 || weight.shape.size() != x.shape.size() || groups < 1 ||
      Volume({weight.shape[1], groups}) != x.shape[1] || weight.shape[0] % groups != 0) {
    return Mismatch(x, weight);
  }
  DDP_ASSIGN_OR_RETURN(Window window,
                       ReadWindow(in, x.shape, {weight.shape.begin() + 2, weight.shape.end()}));
  window.out_channels = weight.shape[0];
  window.groups = groups;
  DDP_ASSIGN_OR_RETURN(const ValueId bias, ReadBias(in, window.out_channels));
  return in.Emit({.op = Op::kConv, .inputs = {x.value, weight.value, bias}, .window = window},
                 OutputShape(x.shape, window));
}

bool EveryWindowSeesInput(const Axis& axis) {
  for (int64_t position = 0; position < axis.out; ++position) {
    const int64_t first_tap =
        DivideUp(std::max<int64_t>(-axis.Source(position, 0), 0), axis.dilation);
    if (first_tap >= axis.kernel || axis.Source(position, first_tap) >= axis.in) return false;
  }
  return true;
}

absl::StatusOr<Tensor> MaxPool(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0, Tensor::kActivation));
  DDP_ASSIGN_OR_RETURN(const Window window, ReadWindow(in, x.shape, in.Ints("kernel_shape", {})));
  if (!EveryWindowSeesInput(window.rows) || !EveryWindowSeesInput(window.columns)) {
    return BadInput("one of its windows covers only padding. Use less padding.");
  }
  return in.Emit({.op = Op::kMaxPool, .inputs = {x.value}, .window = window},
                 OutputShape(x.shape, window), /*outputs=*/2);
}

// Gemm and MatMul: the latter is the former with its defaults.
absl::StatusOr<Tensor> Linear(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0, Tensor::kActivation));
  DDP_ASSIGN_OR_RETURN(const Tensor weight, in.Input(1, Tensor::kWeight));
  if (in.Int("transA", 0) != 0 || in.Float("alpha", 1) != 1 ||
      (in.HasInput(2) && in.Float("beta", 1) != 1)) {
    return BadInput("transA, alpha and beta are supported only at their defaults.");
  }
  if (x.shape.size() != 2) {
    return BadInput("its input has the shape ", FormatShape(x.shape),
                    ". Flatten it to [batch, features] before a linear layer.");
  }
  const bool transposed = in.Int("transB", 0) == 0;
  if (weight.shape.size() != 2 || weight.shape[transposed ? 0 : 1] != x.shape[1]) {
    return Mismatch(x, weight);
  }
  const Dense dense = {x.shape[1], weight.shape[transposed ? 1 : 0], transposed};
  DDP_ASSIGN_OR_RETURN(const ValueId bias, ReadBias(in, dense.out));
  return in.Emit({.op = Op::kLinear, .inputs = {x.value, weight.value, bias}, .dense = dense},
                 {in.samples(), dense.out});
}

absl::StatusOr<Tensor> Relu(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0, Tensor::kActivation));
  return in.Emit({.op = Op::kRelu, .inputs = {x.value}}, x.shape);
}

absl::StatusOr<Tensor> Add(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor a, in.Input(0, Tensor::kActivation));
  DDP_ASSIGN_OR_RETURN(const Tensor b, in.Input(1, Tensor::kActivation));
  if (a.shape != b.shape) {
    return BadInput("it adds the shapes ", FormatShape(a.shape), " and ", FormatShape(b.shape),
                    "; only equal shapes are supported.");
  }
  return in.Emit({.op = Op::kAdd, .inputs = {a.value, b.value}}, a.shape);
}

}  // namespace

ImportRules LayerRules() {
  return {{"Add", Add},       {"Conv", Conv},       {"Gemm", Linear},
          {"MatMul", Linear}, {"MaxPool", MaxPool}, {"Relu", Relu}};
}

}  // namespace ddp
