// Import rules for the operators that pick, cut, join and pad.

#include "common/base/text.h"
#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

Tensor SliceAxes(Importer& in) {
  Tensor x = in[0];
  const Shape starts = in.Setting(1, "starts").value_or(Shape());
  const Shape ends = in.Setting(2, "ends").value_or(Shape());
  const Shape axes = AxesOf(in.Setting(3, "axes").value_or(Sequence(std::ssize(starts))), x.rank());
  const Shape steps = in.Setting(4, "steps").value_or(Shape(starts.size(), 1));
  Require(ends.size() == starts.size() && axes.size() == starts.size() &&
              steps.size() == starts.size() && std::count(steps.begin(), steps.end(), 0) == 0,
          "its starts, ends, axes and steps do not go together.");
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t size = x.shape()[axes[i]];
    const int64_t back = steps[i] < 0 ? 1 : 0;
    const auto place = [&](int64_t at) {
      return std::clamp(at < 0 ? at + size : at, -back, size - back);
    };
    const int64_t first = std::max<int64_t>(place(starts[i]), size > 0 ? 0 : -back);
    const int64_t distance = back == 1 ? first - place(ends[i]) : place(ends[i]) - first;
    x = Slice(x, axes[i], first, DivideUp(std::max<int64_t>(distance, 0), std::abs(steps[i])),
              steps[i]);
  }
  return x;
}

Tensors Cut(const Tensor& x, int64_t axis, const Shape& lengths) {
  Tensors parts;
  int64_t first = 0;
  for (const int64_t length : lengths) {
    Require(length >= 0 && length <= x.shape()[axis] - first, "it cannot cut ", x.shape()[axis],
            " elements into ", absl::StrJoin(lengths, ", "), ".");
    parts.push_back(Slice(x, axis, std::exchange(first, first + length), length));
  }
  return parts;
}

Shape EqualLengths(int64_t size, int64_t each) {
  Require(each > 0 && size / each <= 1 << 16, "it cannot cut ", size, " elements into pieces of ",
          each, ".");
  Shape lengths;
  for (int64_t first = 0; first < size; first += each)
    lengths.push_back(std::min(each, size - first));
  return lengths;
}

Tensors Split(Importer& in) {
  const int64_t axis = in.AxisOr(0);
  const int64_t size = in[0].shape()[axis];
  const std::optional<Shape> lengths = in.Setting(1, "split");
  return Cut(in[0], axis,
             lengths ? *lengths : EqualLengths(size, DivideUp(size, in.node().output_size())));
}

// The newer exporter writes x.split() as this and SequenceAt.
Tensors SplitToSequence(Importer& in) {
  const int64_t axis = in.AxisOr(0);
  const bool listed = in.Has(1) && in[1].rank() > 0;
  Tensors parts =
      Cut(in[0], axis,
          listed ? in.Integers(1)
                 : EqualLengths(in[0].shape()[axis], in.Has(1) ? in.Integers(1)[0] : 1));
  if (!in.Has(1) && in.Int("keepdims", 1) == 0) {
    for (Tensor& part : parts) part = Gather(part, axis, 0);
  }
  in.sequences()[in.node().output(0)] = parts;
  return {};
}

Tensor SequenceAt(Importer& in) {
  Require(in.Has(1) && in[1].size() == 1 && in.sequences().contains(in.node().input(0)),
          "it is supported only on the result of a SplitToSequence.");
  const Tensors& parts = in.sequences()[in.node().input(0)];
  return parts[Position(in.Integers(1)[0], std::ssize(parts))];
}

// A table with its picked axes flattened, and each tuple of indices as one index into that.
std::pair<Tensor, Tensor> Flattened(const Tensor& table, const Tensor& tuples, int64_t batch_axes) {
  const Shape& shape = table.shape();
  Require(batch_axes >= 0 && batch_axes < tuples.rank() && tuples.shape().back() > 0 &&
              tuples.shape().back() <= table.rank() - batch_axes,
          "indices of the shape ", FormatShape(tuples.shape()), " do not fit the shape ",
          FormatShape(shape), ".");
  const int64_t picked_axes = batch_axes + tuples.shape().back();
  Shape rows(shape.begin() + picked_axes - 1, shape.end());
  rows[0] = Volume({shape.begin(), shape.begin() + picked_axes});
  if (picked_axes == 1) return {table, Gather(tuples, tuples.rank() - 1, 0)};
  Tensor flat = 0;
  Tensor fits = 1;
  for (int64_t axis = 0; axis < picked_axes; ++axis) {
    const auto size = static_cast<double>(shape[axis]);
    const Tensor index = axis < batch_axes ? Positions(shape[axis], axis, tuples.rank() - 1)
                                           : Gather(tuples, tuples.rank() - 1,
                                                    static_cast<double>(axis - batch_axes));
    flat = flat * size + Where(index < 0, index + size, index);
    fits = fits * (index < size) * (-size - 1 < index);
  }
  // Otherwise an index that is out of range would land in a neighbouring row.
  return {Reshape(table, rows), Where(fits, flat, static_cast<double>(rows[0]))};
}

Tensor GatherND(Importer& in) {
  const auto [table, indices] = Flattened(in[0], in[1], in.Int("batch_dims", 0));
  return Gather(table, 0, indices);
}

Fn ReductionOf(const Importer& in) {
  static const std::map<std::string, Fn> known = {{"none", Fn::kReplace},
                                                  {"add", Fn::kAdd},
                                                  {"mul", Fn::kMul},
                                                  {"max", Fn::kMax},
                                                  {"min", Fn::kMin}};
  const std::string name = in.Text("reduction", "none");
  Require(known.contains(name), "the reduction ", Quoted(name), " is not supported.");
  return known.at(name);
}

Tensor ScatterND(Importer& in) {
  const auto [table, indices] = Flattened(in[0], in[1], 0);
  if (table.size() == 0) return in[0];
  const Shape shape = {indices.size(), table.size() / table.shape()[0]};
  const Tensor rows = ScatterElements(Reshape(table, {table.shape()[0], shape[1]}), 0,
                                      Broadcast(Reshape(indices, {shape[0], 1}), shape),
                                      Reshape(in[2], shape), ReductionOf(in));
  return Reshape(rows, in[0].shape());
}

Tensor ScatterAlongAxis(Importer& in) {
  return ScatterElements(in[0], in.AxisOr(0), in[1], in[2], ReductionOf(in));
}

Tensors TopK(Importer& in) {
  const int64_t axis = in.AxisOr(-1);
  const Shape count = in.Has(1) ? in.Integers(1) : Shape{in.Int("k", 0)};
  Require(count.size() == 1, "its k must be one number.");
  const Tensor indices = TopIndices(in[0], axis, count[0], in.Int("largest", 1) != 0);
  return {GatherElements(in[0], axis, indices), indices};
}

Tensor OneHot(Importer& in) {
  const double depth = std::trunc(in.Number(1, 0));
  Require(depth >= 1 && depth <= kLargestIndex && in[2].shape() == Shape{2},
          "it needs a number of classes and two values.");
  const int64_t axis = Position(in.Int("axis", -1), in[0].rank() + 1);
  const Tensor index = Unsqueezed(Apply(Fn::kTrunc, {in[0].As(Element::kFloat)}), axis);
  const Tensor hot = Equal(Where(index < 0, index + depth, index),
                           Positions(std::llround(depth), axis, index.rank()));
  return Where(hot, Gather(in[2], 0, 1), Gather(in[2], 0, 0));
}

Taps BorderTaps(const std::string& mode, int64_t size, int64_t before, int64_t after) {
  Require(size > 0 && std::max({size, std::abs(before), std::abs(after)}) < kLargestIndex &&
              before + size + after >= 0,
          "it cannot pad ", size, " elements by ", before, " and ", after, ".");
  const int64_t period = mode == "wrap" ? size : std::max<int64_t>(2 * size - 2, 1);
  Taps taps;
  for (int64_t at = -before; at < size + after; ++at) {
    const int64_t phase = (at % period + period) % period;
    const int64_t source = mode == "edge" ? std::clamp<int64_t>(at, 0, size - 1)
                           : phase < size ? phase
                                          : period - phase;
    taps.push_back({{static_cast<int32_t>(source)}});
  }
  return taps;
}

Tensor PadAxes(Importer& in) {
  Tensor x = in[0];
  const Shape pads = in.Setting(1, "pads").value_or(Shape());
  const Shape axes = AxesOf(in.Setting(3, "axes").value_or(Sequence(x.rank())), x.rank());
  const std::string mode = in.Text("mode", "constant");
  Require(pads.size() == 2 * axes.size(), "it needs two pads for each axis.");
  Require(mode == "constant" || mode == "edge" || mode == "reflect" || mode == "wrap", "the mode ",
          Quoted(mode), " is not supported.");
  const Tensor filler = in.Has(2) && in[2].size() > 0 ? in[2] : in.Float("value", 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const auto [before, after] = std::pair(pads[i], pads[axes.size() + i]);
    const int64_t size = x.shape()[axes[i]];
    if (before == 0 && after == 0) continue;
    if (mode != "constant") {
      x = Resample(x, axes[i], BorderTaps(mode, size, before, after));
      continue;
    }
    x = Pad(x, axes[i], before, after);
    if (filler.known && filler.Numbers()[0] == 0) continue;
    const Tensor ones = Positions(size, axes[i], x.rank()) * 0 + 1;
    x = Where(Pad(ones, axes[i], before, after), x, filler);
  }
  return x;
}

Tensor Trilu(Importer& in) {
  const Tensor& x = in[0];
  Require(x.rank() >= 2, "it needs matrices.");
  const Tensor diagonal =
      Positions(x.shape().back(), 1, 2) - Positions(x.shape()[x.rank() - 2], 0, 2);
  const double k = in.Number(1, 0);
  return Where(in.Int("upper", 1) != 0 ? diagonal < k : k < diagonal, 0, x).As(x.type);
}

Tensor CumSum(Importer& in) {
  constexpr int64_t kLongest = 8192;  // Its table grows with the square.
  const int64_t axis =
      Position(std::llround(std::clamp(in.Number(1, 0), -99.0, 99.0)), in[0].rank());
  const int64_t size = in[0].shape()[axis];
  Require(size <= kLongest, "it sums ", WithCommas(size), " elements; the limit is ",
          WithCommas(kLongest), ".");
  const bool reverse = in.Int("reverse", 0) != 0;
  const int64_t itself = in.Int("exclusive", 0) == 0 ? 1 : 0;
  Taps taps(size);
  for (int32_t j = 0; j < size; ++j) {
    const Range sources = reverse ? Range{j + 1 - itself, size} : Range{0, j + itself};
    for (int64_t i = sources.first; i < sources.end; ++i)
      taps[j].push_back({static_cast<int32_t>(i)});
  }
  return Resample(in[0], axis, std::move(taps));
}

}  // namespace

ImportRules IndexingRules() {
  return {
      {"Concat", [](Importer& in) { return Concat(in.All(), in.AxisOr(0)); }},
      {"CumSum", CumSum},
      {"Gather", [](Importer& in) { return Gather(in[0], in.AxisOr(0), in[1]); }},
      {"GatherElements", [](Importer& in) { return GatherElements(in[0], in.AxisOr(0), in[1]); }},
      {"GatherND", GatherND},
      {"OneHot", OneHot},
      {"Pad", PadAxes},
      {"ScatterElements", ScatterAlongAxis},
      {"ScatterND", ScatterND},
      {"SequenceAt", SequenceAt},
      {"Slice", SliceAxes},
      {"Split", Split},
      {"SplitToSequence", SplitToSequence},
      {"TopK", TopK},
      {"Trilu", Trilu}};
}

}  // namespace ddp::engine
