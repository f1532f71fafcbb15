// Import rules for the operators that only rearrange sizes. None of them leaves a node.

#include <algorithm>
#include <set>

#include "worker/graph/onnx/importer.h"
#include "worker/graph/onnx/tensors.h"

namespace ddp {
namespace {

constexpr int64_t kLongestSizeList = 64;

Tensor List(std::vector<int64_t> integers) {
  const int64_t length = std::ssize(integers);
  return {.shape = {length}, .integers = std::move(integers)};
}

// ONNX counts negative positions from the end.
absl::StatusOr<int64_t> Position(int64_t index, int64_t size) {
  if (index < -size || index >= size) return BadInput("the index ", index, " is out of range.");
  return index < 0 ? index + size : index;
}

absl::StatusOr<Tensor> View(const Importer& in, Tensor tensor, const Shape& shape) {
  const bool mixes_samples =
      tensor.kind == Tensor::kActivation && (shape.empty() || shape[0] != in.samples());
  if (mixes_samples || Volume(shape) != Volume(tensor.shape)) {
    return BadInput("it turns the shape ", FormatShape(tensor.shape), " into ", FormatShape(shape),
                    ", which does not keep each sample's values together. ",
                    "Check its sizes against the data's shape.");
  }
  tensor.shape = shape;
  return tensor;
}

absl::StatusOr<Tensor> Reshape(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0));
  DDP_ASSIGN_OR_RETURN(const Tensor target, in.Input(1, Tensor::kIntegers));
  Shape shape = target.integers;
  if (x.kind == Tensor::kActivation && !shape.empty() && shape[0] > 0 &&
      shape[0] == in.exported_batch()) {
    shape[0] = in.samples();
  }
  for (size_t i = 0; i < shape.size() && i < x.shape.size(); ++i) {
    if (shape[i] == 0 && in.Int("allowzero", 0) == 0) shape[i] = x.shape[i];
  }
  if (const auto open = std::find(shape.begin(), shape.end(), -1); open != shape.end()) {
    *open = 1;
    const int64_t rest = Volume(shape);
    *open = rest > 0 && Volume(x.shape) % rest == 0 ? Volume(x.shape) / rest : -1;
  }
  return View(in, x, shape);
}

absl::StatusOr<Tensor> Flatten(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0));
  DDP_ASSIGN_OR_RETURN(const int64_t axis, Position(in.Int("axis", 1), std::ssize(x.shape)));
  const auto cut = x.shape.begin() + axis;
  return View(in, x, {Volume({x.shape.begin(), cut}), Volume({cut, x.shape.end()})});
}

// An attribute before opset 13, an input since.
absl::StatusOr<std::set<int64_t>> Axes(const Importer& in, int64_t rank, bool adds_axes) {
  std::vector<int64_t> given = in.Ints("axes", {});
  if (in.HasInput(1)) {
    DDP_ASSIGN_OR_RETURN(const Tensor list, in.Input(1, Tensor::kIntegers));
    given = list.integers;
  }
  std::set<int64_t> axes;
  for (const int64_t axis : given) {
    DDP_ASSIGN_OR_RETURN(const int64_t at,
                         Position(axis, rank + (adds_axes ? std::ssize(given) : 0)));
    if (!axes.insert(at).second) return BadInput("it names the axis ", axis, " twice.");
  }
  return axes;
}

absl::StatusOr<Tensor> Unsqueeze(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0));
  DDP_ASSIGN_OR_RETURN(const std::set<int64_t> axes, Axes(in, std::ssize(x.shape), true));
  Shape shape = x.shape;
  for (const int64_t axis : axes) shape.insert(shape.begin() + axis, 1);
  return View(in, x, shape);
}

absl::StatusOr<Tensor> Squeeze(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0));
  DDP_ASSIGN_OR_RETURN(const std::set<int64_t> axes, Axes(in, std::ssize(x.shape), false));
  Shape shape;
  for (int64_t axis = 0; axis < std::ssize(x.shape); ++axis) {
    const bool is_batch = axis == 0 && x.kind == Tensor::kActivation;
    const bool drop = axes.empty() ? x.shape[axis] == 1 && !is_batch : axes.contains(axis);
    if (!drop) shape.push_back(x.shape[axis]);
  }
  return View(in, x, shape);
}

absl::StatusOr<Tensor> Identity(Importer& in) { return in.Input(0); }

absl::StatusOr<Tensor> Constant(Importer& in) {
  if (const auto* list = in.Attribute("value_ints")) {
    return List({list->ints().begin(), list->ints().end()});
  }
  if (const auto* number = in.Attribute("value_int")) return Tensor{.integers = {number->i()}};
  const auto* value = in.Attribute("value");
  if (value == nullptr) return BadInput("only integer constants are supported.");
  DDP_ASSIGN_OR_RETURN(std::vector<int64_t> integers, ReadIntegers(value->t()));
  return Tensor{.shape = ShapeOf(value->t()), .integers = std::move(integers)};
}

absl::StatusOr<Tensor> SizesOf(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor x, in.Input(0));
  const int64_t rank = std::ssize(x.shape);
  const auto clamp = [&](int64_t at) {
    return std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank);
  };
  const int64_t start = clamp(in.Int("start", 0));
  const int64_t end = std::max(start, clamp(in.Int("end", rank)));
  return List({x.shape.begin() + start, x.shape.begin() + end});
}

absl::StatusOr<Tensor> SizeList(const Importer& in, int index) {
  DDP_ASSIGN_OR_RETURN(Tensor list, in.Input(index, Tensor::kIntegers));
  if (list.shape.size() != 1 || list.shape[0] > kLongestSizeList) {
    return BadInput("it is supported only on lists of sizes.");
  }
  return list;
}

absl::StatusOr<Tensor> Gather(Importer& in) {
  DDP_ASSIGN_OR_RETURN(const Tensor list, SizeList(in, 0));
  DDP_ASSIGN_OR_RETURN(Tensor picks, in.Input(1, Tensor::kIntegers));
  for (int64_t& pick : picks.integers) {
    DDP_ASSIGN_OR_RETURN(const int64_t at, Position(pick, list.shape[0]));
    pick = list.integers[at];
  }
  return picks;
}

absl::StatusOr<Tensor> Concat(Importer& in) {
  std::vector<int64_t> joined;
  for (int i = 0; i < in.node().input_size(); ++i) {
    DDP_ASSIGN_OR_RETURN(const Tensor part, SizeList(in, i));
    joined.insert(joined.end(), part.integers.begin(), part.integers.end());
  }
  return List(std::move(joined));
}

}  // namespace

ImportRules ShapeRules() {
  return {{"Concat", Concat}, {"Constant", Constant}, {"Flatten", Flatten},
          {"Gather", Gather}, {"Identity", Identity}, {"Reshape", Reshape},
          {"Shape", SizesOf}, {"Squeeze", Squeeze},   {"Unsqueeze", Unsqueeze}};
}

}  // namespace ddp
