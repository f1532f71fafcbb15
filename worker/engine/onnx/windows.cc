// Import rules for convolutions and pooling. Kernels know two dimensions: one becomes two with a
// single row, and a third is folded into the batch and the channels.

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

constexpr int64_t kLargestWindowSetting = 1 << 16;

using Axes = std::vector<Axis>;

Shape Checked(Shape values, size_t count, int64_t least) {
  Require(values.size() == count && std::all_of(values.begin(), values.end(),
                                                [&](int64_t value) {
                                                  return least <= value &&
                                                         value <= kLargestWindowSetting;
                                                }),
          "its kernel, strides, dilations or pads are invalid, or above ",
          WithCommas(kLargestWindowSetting), ". Export the model again.");
  return values;
}

// With `in` as the first input has it, and no `out` yet.
Axes ReadAxes(const Importer& in, const Shape& kernel) {
  const Shape& shape = in[0].shape();
  Require(shape.size() >= 3 && shape.size() <= 5 && in[0].size() > 0 &&
              Volume({shape.begin() + 2, shape.end()}) < kLargestIndex * 8,
          "its input has the shape ", FormatShape(shape),
          "; windows need [batch, channels] and then one to three axes.");
  const size_t rank = shape.size() - 2;
  Checked(kernel, rank, 1);
  const Shape strides = Checked(in.Ints("strides", Shape(rank, 1)), rank, 1);
  const Shape dilations = Checked(in.Ints("dilations", Shape(rank, 1)), rank, 1);
  const Shape pads = Checked(in.Ints("pads", Shape(2 * rank, 0)), 2 * rank, 0);
  Axes axes;
  for (size_t i = 0; i < rank; ++i)
    axes.push_back({shape[2 + i], 0, kernel[i], strides[i], dilations[i], pads[i], pads[rank + i]});
  return axes;
}

Shape KernelOf(const Importer& in) {
  const Shape& weight = in[1].shape();
  Require(in[1].rank() == in[0].rank() && weight.size() > 2 && in[1].size() > 0,
          "its input of the shape ", FormatShape(in[0].shape()),
          " does not fit its weight of the shape ", FormatShape(weight), ".");
  return {weight.begin() + 2, weight.end()};
}

Axes Slide(const Importer& in, const Shape& kernel) {
  Axes axes = ReadAxes(in, kernel);
  const std::string auto_pad = in.Text("auto_pad", "");
  const bool ceil_mode = in.Int("ceil_mode", 0) != 0;
  for (Axis& axis : axes) {
    if (auto_pad.starts_with("SAME")) {
      const int64_t covered = (DivideUp(axis.in, axis.stride) - 1) * axis.stride + axis.reach();
      const int64_t padding = std::max<int64_t>(covered - axis.in, 0);
      axis.pad_before = (padding + (auto_pad == "SAME_LOWER" ? 1 : 0)) / 2;
      axis.pad_after = padding - axis.pad_before;
    }
    const int64_t slack = axis.padded() - axis.reach() + (ceil_mode ? axis.stride - 1 : 0);
    Require(slack >= 0, "its window of ", axis.reach(), " is larger than its input of ",
            axis.padded(), ". Use larger samples, a smaller kernel or padding.");
    axis.out = slack / axis.stride + 1;
    if (ceil_mode && axis.Source(axis.out - 1, 0) >= axis.in) --axis.out;
    Require(Volume({axis.out, axis.kernel}) < kLargestIndex * 8,
            "its windows are too many and too large.");
  }
  return axes;
}

// Calls visit(position, tap, source) for every tap that is not on padding.
template <typename Visit>
void ForEachTap(const Axis& axis, const Visit& visit) {
  for (int32_t position = 0; position < axis.out; ++position) {
    for (int32_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t source = axis.Source(position, tap);
      if (Range{0, axis.in}.contains(source)) visit(position, tap, static_cast<int32_t>(source));
    }
  }
}

Tensor WithOneRow(const Tensor& x) {
  return Reshape(x, {x.shape()[0], x.shape()[1], 1, x.shape()[2]});
}
Tensor WithoutRow(const Tensor& x) { return Gather(x, 2, 0); }

// Between [batch, channels, depth, rows, columns] and [batch * depth, channels, rows, columns].
Tensor AsPlanes(const Tensor& x) {
  const Shape& s = x.shape();
  return Reshape(MoveAxis(x, 2, 1), {s[0] * s[2], s[1], s[3], s[4]});
}
Tensor AsVolumes(const Tensor& x, int64_t depth) {
  const Shape& s = x.shape();
  return MoveAxis(Reshape(x, {s[0] / depth, depth, s[1], s[2], s[3]}), 1, 2);
}
Tensor DepthInChannels(const Tensor& weight) {
  const Shape& s = weight.shape();
  return Reshape(weight, {s[0], s[1] * s[2], s[3], s[4]});
}

Tensor ConvRule(Importer& in) {
  const Axes axes = Slide(in, KernelOf(in));
  // The newer exporter writes zeros where a layer has no bias.
  const bool zeros = in.Has(2) && in[2].known && in.Numbers(2) == std::vector<double>(in[2].size());
  const MaybeTensor bias = zeros ? std::nullopt : in.Optional(2);
  const auto conv = [&](const Tensor& x, const Tensor& weight, const Axis& rows) {
    return Conv(in.graph(), x, weight, bias, in.Int("group", 1), rows, axes.back());
  };
  if (axes.size() == 1) return WithoutRow(conv(WithOneRow(in[0]), WithOneRow(in[1]), {}));
  if (axes.size() == 2) return conv(in[0], in[1], axes[0]);
  const Axis& depth = axes[0];
  Taps taps(depth.kernel * depth.out);
  ForEachTap(depth, [&](int position, int tap, int source) {
    taps[tap * depth.out + position] = {{source}};
  });
  const Shape& s = in[0].shape();
  const Tensor unfolded =
      Reshape(Resample(in[0], 2, taps), {s[0], s[1] * depth.kernel, depth.out, s[3], s[4]});
  return AsVolumes(conv(AsPlanes(unfolded), DepthInChannels(in[1]), axes[1]), depth.out);
}

// The convolution that a transposed one undoes. Its padding may be negative.
Axes Undone(const Importer& in) {
  Axes axes = ReadAxes(in, KernelOf(in));
  const Shape extra = Checked(in.Ints("output_padding", Shape(axes.size(), 0)), axes.size(), 0);
  const Shape wanted = in.Ints("output_shape", {});
  const std::string auto_pad = in.Text("auto_pad", "");
  for (size_t i = 0; i < axes.size(); ++i) {
    Axis& axis = axes[i];
    axis.out = axis.in;
    const int64_t full = (axis.out - 1) * axis.stride + axis.reach();
    axis.in = full + extra[i] - axis.pad_before - axis.pad_after;
    if (wanted.size() >= axes.size() || auto_pad.starts_with("SAME")) {
      axis.in = wanted.size() < axes.size() ? axis.out * axis.stride
                                            : wanted[wanted.size() - axes.size() + i];
      const int64_t padding = std::max<int64_t>(full + extra[i] - axis.in, 0);
      axis.pad_before = (padding + (auto_pad == "SAME_UPPER" ? 0 : 1)) / 2;
    }
    Require(axis.in > 0 && std::max(axis.in, full) < kLargestIndex, "its output would have ",
            axis.in, " positions.");
    axis.pad_after = full - axis.pad_before - axis.in;
  }
  return axes;
}

Tensor ConvTransposeRule(Importer& in) {
  const Axes axes = Undone(in);
  // Output past the last window's reach is zeros, and only a stride's worth fits the geometry.
  const auto beyond = [](const Axis& axis) {
    return -axis.pad_after >= axis.stride ? -axis.pad_after : 0;
  };
  const auto within = [&](Axis axis) {
    axis.in -= beyond(axis);
    axis.pad_after = std::max<int64_t>(axis.pad_after, 0);
    Require(axis.in > 0, "its padding leaves no output.");
    return axis;
  };
  const auto spread = [&](const Tensor& x, const Tensor& weight, const Axis& rows) {
    const Tensor y =
        ConvTranspose(in.graph(), x, weight, in.Int("group", 1), within(rows), within(axes.back()));
    return Pad(Pad(y, 2, 0, beyond(rows)), 3, 0, beyond(axes.back()));
  };
  Tensor y;
  if (axes.size() == 1) y = WithoutRow(spread(WithOneRow(in[0]), WithOneRow(in[1]), {}));
  if (axes.size() == 2) y = spread(in[0], in[1], axes[0]);
  if (axes.size() == 3) {
    const Axis& depth = axes[0];
    y = AsVolumes(spread(AsPlanes(in[0]), DepthInChannels(in[1]), axes[1]), depth.out);
    Taps taps(depth.in);
    ForEachTap(depth, [&](int position, int tap, int target) {
      taps[target].push_back({static_cast<int32_t>(tap * depth.out + position)});
    });
    const Shape s = y.shape();
    y = Resample(Reshape(y, {s[0], s[1] / depth.kernel, depth.kernel * s[2], s[3], s[4]}), 2, taps);
  }
  return in.Has(2) ? y + Broadcast(PerChannel(in[2], y.rank()), y.shape()) : y;
}

Taps TapsOf(const Axis& axis) {
  Taps taps(axis.out);
  ForEachTap(axis,
             [&](int position, int /*tap*/, int source) { taps[position].push_back({source}); });
  return taps;
}

// One tap's input for every position. On padding, the nearest that is not.
Tensor UnderTap(const Tensor& x, int64_t at, const Axis& axis, int64_t tap) {
  Taps taps = TapsOf(axis);
  for (std::vector<Tap>& window : taps) window = {window[std::min(tap, std::ssize(window) - 1)]};
  return Resample(x, at, std::move(taps));
}

// Where in the input each maximum is. Going backwards leaves the first of equals.
Tensor PlacesOfMaxima(const Importer& in, const Axes& axes, const Tensor& maxima) {
  const Shape& shape = in[0].shape();
  Shape order = Sequence(in[0].rank());
  if (in.Int("storage_order", 0) != 0) std::reverse(order.begin() + 2, order.end());
  const Strided numbering = Strided::InOrder(shape, order);
  Require(in[0].size() <= kLargestIndex, "its indices exceed ", WithCommas(kLargestIndex), ".");
  int64_t taps = 1;
  for (const Axis& axis : axes) taps *= axis.kernel;
  Require(taps <= 1024, "indices are supported for windows of up to 1,024 elements.");
  Tensor places = 0;
  while (taps-- > 0) {
    Tensor values = in[0];
    Tensor numbers = Tensor::List(Sequence(values.size())).Viewed(numbering);
    for (int64_t i = std::ssize(axes) - 1, rest = taps; i >= 0; rest /= axes[i--].kernel) {
      values = UnderTap(values, 2 + i, axes[i], rest % axes[i].kernel);
      numbers = UnderTap(numbers, 2 + i, axes[i], rest % axes[i].kernel);
    }
    places = Where(Equal(values, maxima), numbers, places);
  }
  return places.As(Element::kInt64);
}

Tensors MaxPoolRule(Importer& in) {
  const Axes axes = Slide(in, in.Ints("kernel_shape", {}));
  for (const Axis& axis : axes) {
    for (const std::vector<Tap>& window : TapsOf(axis))
      Require(!window.empty(), "one of its windows covers only padding. Use less padding.");
  }
  Tensor y;
  if (axes.size() == 1) y = WithoutRow(MaxPool(in.graph(), WithOneRow(in[0]), {}, axes[0]));
  if (axes.size() == 2) y = MaxPool(in.graph(), in[0], axes[0], axes[1]);
  if (axes.size() == 3) {
    y = AsVolumes(MaxPool(in.graph(), AsPlanes(in[0]), axes[1], axes[2]), axes[0].in);
    const Shape s = y.shape();
    const int64_t area = s[3] * s[4];
    y = MaxPool(in.graph(), Reshape(y, {s[0], s[1], s[2], area}), axes[0], {area, area});
    y = Reshape(y, {s[0], s[1], axes[0].out, s[3], s[4]});
  }
  return in.WantsOutput(1) ? Tensors{y, PlacesOfMaxima(in, axes, y)} : Tensors{y};
}

// The mean over a box is the mean along each of its sides in turn.
Tensor AveragePool(Importer& in) {
  Tensor x = in[0];
  int64_t at = 2;
  for (const Axis& axis : Slide(in, in.Ints("kernel_shape", {}))) {
    Taps taps = TapsOf(axis);
    for (int64_t position = 0; position < axis.out; ++position) {
      const int64_t with_padding =
          std::min(axis.kernel, DivideUp(axis.padded() - position * axis.stride, axis.dilation));
      const int64_t count =
          in.Int("count_include_pad", 0) != 0 ? with_padding : std::ssize(taps[position]);
      for (Tap& tap : taps[position]) tap.weight = 1 / static_cast<float>(count);
    }
    x = Resample(x, at++, std::move(taps));
  }
  return x;
}

}  // namespace

ImportRules WindowRules() {
  return {{"AveragePool", AveragePool},
          {"Conv", ConvRule},
          {"ConvTranspose", ConvTransposeRule},
          {"MaxPool", MaxPoolRule}};
}

}  // namespace ddp::engine
