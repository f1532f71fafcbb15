#include "worker/engine/graph/along_axes.h"

#include <algorithm>

#include "common/base/text.h"
#include "worker/engine/graph/integers.h"

namespace ddp::engine {
namespace {

// Around the axes order[places].
Slab SlabOver(const Shape& shape, const Shape& order, Range places) {
  Slab slab;
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    (place < places.first ? slab.outer
     : place < places.end ? slab.length
                          : slab.inner) *= shape[order[place]];
  }
  return slab;
}

}  // namespace

Slab SlabOf(const Shape& shape, const Shape& order, int64_t axis) {
  const int64_t place = std::find(order.begin(), order.end(), axis) - order.begin();
  return SlabOver(shape, order, {place, place + 1});
}

Tensor Sum(const Tensor& x, const Shape& axes) {
  if (x.known) return Combine(Fn::kAdd, x, axes);
  if (IsInteger(x.type)) {
    int64_t terms = 1;
    for (const int64_t axis : axes) terms *= x.shape()[axis];
    return SumByDigits(x, terms, [&](const Tensor& digits) { return Sum(digits, axes); });
  }
  const Shape order = x.at.MemoryOrder();
  const auto summed = [&](int64_t place) {
    return x.shape()[order[place]] == 1 || std::count(axes.begin(), axes.end(), order[place]) > 0;
  };
  Tensor sum = x;
  for (Range run; run.first < x.rank(); run.first = ++run.end) {
    Shape shape = sum.shape();
    for (; run.end < x.rank() && summed(run.end); ++run.end) shape[order[run.end]] = 1;
    if (shape == sum.shape()) continue;
    const Node node = {.op = Op::kSum,
                       .inputs = {Packed(*x.graph, sum, order)},
                       .slab = SlabOver(sum.shape(), order, run)};
    sum = Emit(*x.graph, node, Strided::InOrder(shape, order));
  }
  return sum.As(x.type);
}

Tensor Mean(const Tensor& x, const Shape& axes) {
  double count = 1;
  for (const int64_t axis : axes) count *= static_cast<double>(x.shape()[axis]);
  return Sum(x, axes) / count;
}

// Halves an axis until one element is left, which needs no kernel and no gradient of its own.
Tensor Combine(Fn fn, const Tensor& x, const Shape& axes) {
  Tensor rest = x;
  for (const int64_t axis : axes) {
    if (x.shape()[axis] == 0) {
      rest = Broadcast(fn == Fn::kMul ? 1 : 0, With(rest.shape(), axis, 1)).As(x.type);
    }
    std::vector<Tensor> odd;
    for (int64_t size = rest.shape()[axis]; size > 1; size /= 2) {
      if (size % 2 == 1) odd.push_back(Slice(rest, axis, size - 1, 1));
      rest = Apply(fn, {Slice(rest, axis, 0, size / 2), Slice(rest, axis, size / 2, size / 2)});
    }
    for (const Tensor& left_over : odd) rest = Apply(fn, {rest, left_over});
  }
  return rest;
}

Tensor Concat(const std::vector<Tensor>& parts, int64_t axis) {
  Shape shape = With(parts[0].shape(), axis, 0);
  const Tensor* largest = nullptr;  // Of those that are not known.
  Element type = Element::kBool;
  for (const Tensor& part : parts) {
    type = std::max(type, part.type);
    Require(part.rank() == parts[0].rank() && With(part.shape(), axis, shape[axis]) == shape,
            "it cannot join the shapes ", FormatShape(parts[0].shape()), " and ",
            FormatShape(part.shape()), " along axis ", axis, ".");
    shape[axis] += part.shape()[axis];
    if (!part.known && (largest == nullptr || part.size() > largest->size())) largest = &part;
  }
  if (IsInteger(type) && std::ranges::any_of(parts, &Tensor::has_parts)) {
    std::vector<Tensor> floats(parts.size());
    std::ranges::transform(parts, floats.begin(), PartsOf);
    return FromParts(Concat(floats, axis), type);
  }
  if (largest == nullptr) {
    Shape order = Sequence(std::ssize(shape));
    std::swap(order[0], order[axis]);
    std::vector<double> numbers;
    for (const Tensor& part : parts) {
      const std::vector<double> more = Transpose(part, order).Numbers();
      numbers.insert(numbers.end(), more.begin(), more.end());
    }
    const Shape nested = Strided::Contiguous(shape).Permuted(order).shape;
    return Transpose(Tensor::Known(nested, std::move(numbers), type), order);
  }
  const Shape order = largest->at.MemoryOrder();
  const Strided whole = Strided::InOrder(shape, order);
  Node node = {.op = Op::kAssemble};
  Strided target = whole;
  for (const Tensor& part : parts) {
    if (part.size() == 0) continue;
    const Tensor placed = Placed(*largest->graph, part);
    target.shape = part.shape();
    node.inputs.push_back(placed.value);
    node.views.push_back(placed.at.Permuted(order));
    node.targets.push_back(target.Permuted(order));
    target.offset += part.shape()[axis] * whole.strides[axis];
  }
  return Emit(*largest->graph, node, whole).As(type);
}

Tensor Resample(const Tensor& x, int64_t axis, Taps taps) {
  const int64_t length = std::ssize(taps);
  const Shape shape = With(x.shape(), axis, length);
  bool identity = shape == x.shape();
  for (int64_t j = 0; identity && j < length; ++j)
    identity = taps[j].size() == 1 && taps[j][0].source == j && taps[j][0].weight == 1;
  if (identity) return x;
  if (IsInteger(x.type) && (x.has_parts() || !x.known)) {
    size_t terms = 0;
    for (const std::vector<Tap>& window : taps) terms = std::max(terms, window.size());
    const auto resample = [&](const Tensor& floats) { return Resample(floats, axis, taps); };
    if (terms > 1) return SumByDigits(x, static_cast<int64_t>(terms), resample);
    if (x.has_parts()) return FromParts(resample(PartsOf(x)), x.type);
  }

  const Shape order = x.known ? Sequence(x.rank()) : x.at.MemoryOrder();
  const Slab slab = SlabOf(x.shape(), order, axis);
  if (x.known) {
    const std::vector<double> from = x.Numbers();
    std::vector<double> to = Broadcast(0, shape).Numbers();
    for (int64_t i = 0; i < std::ssize(to); ++i) {
      const int64_t first = i / (length * slab.inner) * slab.length * slab.inner + i % slab.inner;
      for (const Tap& tap : taps[i / slab.inner % length])
        to[i] += tap.weight * from[first + tap.source * slab.inner];
    }
    return Tensor::Known(shape, std::move(to), x.type);
  }
  const Node node = {.op = Op::kResample,
                     .inputs = {Packed(*x.graph, x, order)},
                     .slab = slab,
                     .taps = std::make_shared<Taps>(std::move(taps))};
  return Emit(*x.graph, node, Strided::InOrder(shape, order)).As(x.type);
}

Tensor Pad(const Tensor& x, int64_t axis, int64_t before, int64_t after) {
  const int64_t size = x.shape()[axis];
  Require(std::abs(before) < kLargestIndex && std::abs(after) < kLargestIndex &&
              before + size + after >= 0 && size < kLargestIndex,
          "it cannot pad ", size, " elements by ", before, " and ", after, ".");
  Taps taps(before + size + after);
  for (int64_t j = 0; j < std::ssize(taps); ++j) {
    if (Range{0, size}.contains(j - before)) taps[j] = {{static_cast<int32_t>(j - before)}};
  }
  return Resample(x, axis, std::move(taps));
}

Tensor Positions(int64_t count, int64_t axis, int64_t rank) {
  Require(count <= kLargestIndex, "it counts to ", WithCommas(count), "; the limit is ",
          WithCommas(kLargestIndex), ".");
  return Reshape(Tensor::List(Sequence(count)), With(Shape(rank, 1), axis, count));
}

}  // namespace ddp::engine
