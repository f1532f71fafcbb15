// Import rules for the operators that make constants or only rearrange a tensor.

#include "worker/engine/onnx/importer.h"
#include "worker/engine/onnx/rebatch.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

Tensor ReshapeTo(Importer& in) {
  return Reshape(in[0], ResolveReshape(in[0].shape(), in.Rebatched(in.Integers(1)),
                                       in.Int("allowzero", 0) != 0));
}

Tensor Flatten(Importer& in) {
  const Shape& shape = in[0].shape();
  const auto cut = in.Int("axis", 1) == in[0].rank() ? shape.end() : shape.begin() + in.AxisOr(1);
  return Reshape(in[0], in.Rebatched({Volume({shape.begin(), cut}), Volume({cut, shape.end()})}));
}

Tensor Unsqueeze(Importer& in) {
  const Shape given = in.Setting(1, "axes").value_or(Shape());
  Shape axes = AxesOf(given, in[0].rank() + std::ssize(given));
  std::sort(axes.begin(), axes.end());
  Shape shape = in[0].shape();
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return Reshape(in[0], shape);
}

Tensor Squeeze(Importer& in) {
  const Tensor& x = in[0];
  const std::optional<Shape> given = in.Setting(1, "axes");
  const Shape axes = AxesOf(given.value_or(Shape()), x.rank());
  // x.squeeze() does not mean the batch axis of a micro-batch with one sample.
  const bool keeps_first = !x.known && in.graph().samples == 1;
  Shape shape;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    const bool drop = given ? std::count(axes.begin(), axes.end(), axis) > 0
                            : x.shape()[axis] == 1 && !(axis == 0 && keeps_first);
    if (!drop) shape.push_back(x.shape()[axis]);
  }
  return Reshape(x, shape);
}

Tensor TransposeAxes(Importer& in) {
  const Shape axes = Sequence(in[0].rank());
  return Transpose(in[0], in.Ints("perm", {axes.rbegin(), axes.rend()}));
}

Tensor Expand(Importer& in) {
  return Broadcast(in[0], BroadcastShape(in.Rebatched(in.Integers(1)), in[0].shape()));
}

Tensor Tile(Importer& in) {
  const Shape repeats = in.Integers(1);
  Require(std::ssize(repeats) == in[0].rank(), "it needs a number of repeats for each axis.");
  Tensor x = in[0];
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    Shape apart = x.shape();
    Shape joined = x.shape();
    joined[axis] = Volume({joined[axis], repeats[axis]});
    apart.insert(apart.begin() + axis, 1);
    x = Reshape(x, apart);
    apart[axis] = repeats[axis];
    x = Reshape(Broadcast(x, apart), joined);
  }
  return x;
}

int64_t BlockSize(const Importer& in) {
  const int64_t block = in.Int("blocksize", 0);
  Require(in[0].rank() == 4 && block > 0 && block < 1 << 12, "it needs images and a blocksize.");
  return block;
}

Tensor DepthToSpace(Importer& in) {
  const int64_t b = BlockSize(in);
  const Shape& s = in[0].shape();
  const int64_t channels = s[1] / (b * b);
  const Tensor blocks =
      in.Text("mode", "DCR") == "DCR"
          ? Transpose(Reshape(in[0], {s[0], b, b, channels, s[2], s[3]}), {0, 3, 4, 1, 5, 2})
          : Transpose(Reshape(in[0], {s[0], channels, b, b, s[2], s[3]}), {0, 1, 4, 2, 5, 3});
  return Reshape(blocks, {s[0], channels, s[2] * b, s[3] * b});
}

Tensor SpaceToDepth(Importer& in) {
  const int64_t b = BlockSize(in);
  const Shape& s = in[0].shape();
  const Tensor blocks = Reshape(in[0], {s[0], s[1], s[2] / b, b, s[3] / b, b});
  return Reshape(Transpose(blocks, {0, 3, 5, 1, 2, 4}), {s[0], s[1] * b * b, s[2] / b, s[3] / b});
}

Tensor Constant(Importer& in) {
  if (const auto* list = in.Attribute("value_ints"))
    return Tensor::List({list->ints().begin(), list->ints().end()});
  if (const auto* one = in.Attribute("value_int")) return Reshape(Tensor::List({one->i()}), {});
  if (const auto* one = in.Attribute("value_float")) return Tensor(one->f()).As(Element::kFloat);
  if (const auto* list = in.Attribute("value_floats")) {
    return Tensor::Known({list->floats_size()}, {list->floats().begin(), list->floats().end()},
                         Element::kFloat);
  }
  const auto* value = in.Attribute("value");
  Require(value != nullptr, "only constants of numbers are supported.");
  return ReadConstant(value->t());
}

Tensor ConstantOfShape(Importer& in) {
  const auto* value = in.Attribute("value");
  return Broadcast(
      value == nullptr ? Tensor(0).As(Element::kFloat) : Reshape(ReadConstant(value->t()), {}),
      in.Integers(0));
}

Tensor CountUp(Importer& in) {
  const double count = std::ceil((in.Number(1, 0) - in.Number(0, 0)) / in.Number(2, 1));
  Require(count <= kLargestIndex, "it counts too far.");
  return Positions(static_cast<int64_t>(std::max(count, 0.0)), 0, 1) * in[2] + in[0];
}

Tensor SizesOf(Importer& in) {
  const int64_t rank = in[0].rank();
  const auto clamp = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
  };
  const int64_t start = clamp(in.Int("start", 0));
  const int64_t end = std::max(start, clamp(in.Int("end", rank)));
  return Tensor::List({in[0].shape().begin() + start, in[0].shape().begin() + end});
}

}  // namespace

ImportRules ShapeRules() {
  return {{"Constant", Constant},
          {"ConstantOfShape", ConstantOfShape},
          {"DepthToSpace", DepthToSpace},
          {"Expand", Expand},
          {"Flatten", Flatten},
          {"Identity", [](Importer& in) { return in[0]; }},
          {"Range", CountUp},
          {"Reshape", ReshapeTo},
          {"Shape", SizesOf},
          {"Size", [](Importer& in) { return Reshape(Tensor::List({in[0].size()}), {}); }},
          {"SpaceToDepth", SpaceToDepth},
          {"Squeeze", Squeeze},
          {"Tile", Tile},
          {"Transpose", TransposeAxes},
          {"Unsqueeze", Unsqueeze}};
}

}  // namespace ddp::engine
