#include "worker/engine/graph/tensor.h"

#include <algorithm>

#include "common/base/text.h"
#include "worker/engine/graph/elementary.h"
#include "worker/engine/graph/integers.h"

namespace ddp::engine {
namespace {

constexpr int64_t kLargestKnown = int64_t{1} << 27;

void CheckShape(const Shape& shape) {
  Require(std::ssize(shape) <= kMaxAxes && Volume(shape) < int64_t{1} << 60, "the shape ",
          FormatShape(shape), " is too large, or has more than ", kMaxAxes, " axes.");
}

bool NeedsParts(double integer) { return std::abs(integer) > kLargestIndex; }

int64_t Saturated(double number) {
  using Limits = std::numeric_limits<int64_t>;
  if (std::abs(number) < 0x1p63) return static_cast<int64_t>(number);
  return std::isnan(number) ? 0 : number < 0 ? Limits::min() : Limits::max();
}

Element TypeOf(Fn fn, const std::vector<Tensor>& operands) {
  if (Compares(fn)) return Element::kBool;
  Element type = Element::kBool;
  for (const Tensor& operand : operands) type = std::max(type, operand.type);
  return type;
}

Tensor Fold(Fn fn, const std::vector<Tensor>& operands) {
  std::vector<double> numbers[3];
  for (size_t i = 0; i < operands.size(); ++i) numbers[i] = operands[i].Numbers();
  const Element type = TypeOf(fn, operands);
  const std::vector<double>& b = numbers[operands.size() > 1 ? 1 : 0];
  const std::vector<double>& c = numbers[operands.size() - 1];
  for (size_t i = 0; i < b.size(); ++i) {
    const double result = EvaluatePortably(fn, numbers[0][i], b[i], c[i]);
    numbers[0][i] = type == Element::kFloat ? static_cast<float>(result) : result;
  }
  return Tensor::Known(operands[0].shape(), std::move(numbers[0]), type);
}

// The first operand that fills the shape decides, so a channels-last tensor stays one.
Shape OrderFor(const std::vector<Tensor>& operands) {
  for (const Tensor& operand : operands) {
    if (!operand.known && !operand.at.Repeats()) return operand.at.MemoryOrder();
  }
  return Sequence(operands[0].rank());
}

}  // namespace

Tensor::Tensor(double number)
    : type(Element::kBool), known(std::make_shared<std::vector<double>>(1, number)) {}

Tensor Tensor::Known(const Shape& shape, std::vector<double> numbers, Element type) {
  CheckShape(shape);
  if (IsInteger(type) && std::ranges::any_of(numbers, NeedsParts)) {
    Shape integers(numbers.size());
    std::ranges::transform(numbers, integers.begin(), Saturated);
    return KnownIntegers(shape, integers, type);
  }
  Tensor tensor;
  tensor.at = Strided::Contiguous(shape);
  tensor.type = type;
  tensor.known = std::make_shared<std::vector<double>>(std::move(numbers));
  return tensor;
}

Tensor Tensor::KnownIntegers(const Shape& shape, const Shape& integers, Element type) {
  std::vector<double> numbers(integers.begin(), integers.end());
  if (std::ranges::none_of(numbers, NeedsParts)) return Known(shape, std::move(numbers), type);
  numbers.clear();
  for (const int64_t integer : integers) {
    float parts[kIntegerParts];
    SplitIntoParts(integer, parts, kIntegerParts);
    numbers.insert(numbers.end(), std::begin(parts), std::end(parts));
  }
  return FromParts(Known(Appended(shape, kIntegerParts), std::move(numbers), Element::kFloat),
                   type);
}

Tensor Tensor::List(const Shape& integers) {
  return KnownIntegers({std::ssize(integers)}, integers, Element::kInt64);
}

Shape Tensor::Integers() const {
  const std::vector<double> numbers = (has_parts() ? PartsOf(*this) : *this).Numbers();
  Shape integers(size());
  for (size_t i = 0; i < integers.size(); ++i) {
    float parts[kIntegerParts];
    if (has_parts()) std::copy_n(&numbers[i * kIntegerParts], kIntegerParts, parts);
    integers[i] = has_parts() ? JoinParts(parts, kIntegerParts) : Saturated(numbers[i]);
  }
  return integers;
}

std::vector<double> Tensor::Numbers() const {
  Require(size() <= kLargestKnown, "a constant of the shape ", FormatShape(shape()),
          " exceeds the limit of ", WithCommas(kLargestKnown), " values.");
  if (has_parts()) {
    const Shape integers = Integers();
    return {integers.begin(), integers.end()};
  }
  std::vector<double> numbers;
  numbers.reserve(size());
  for (const int64_t offset : at.Offsets()) numbers.push_back((*known)[offset]);
  return numbers;
}

Tensor Tensor::Viewed(Strided view) const {
  CheckShape(view.shape);
  if (view.size() == 0) return Known(view.shape, {}, type);
  Tensor tensor = *this;
  tensor.at = std::move(view);
  return tensor;
}

Tensor Tensor::As(Element element) const {
  Tensor tensor = *this;
  tensor.type = element;
  if (!IsInteger(element)) tensor.part_stride = 0;
  return tensor;
}

std::vector<ValueId> Emit(Graph& graph, Node node, const std::vector<int64_t>& sizes) {
  if (node.name.empty()) node.name = graph.naming;
  node.origin = graph.origin;
  node.outputs.clear();
  for (const int64_t size : sizes)
    node.outputs.push_back(size == 0 ? kNoValue : graph.AddValue({size}));
  return graph.nodes.emplace_back(std::move(node)).outputs;
}

Tensor Emit(Graph& graph, Node node, const Strided& output) {
  CheckShape(output.shape);
  if (output.size() == 0) return Tensor::Known(output.shape, {}, Element::kFloat);
  return {graph, Emit(graph, std::move(node), std::vector{output.size()})[0], output};
}

Tensor Placed(Graph& graph, const Tensor& x) {
  if (!x.known) return x;
  Require(x.size() > 0, "it computes on an empty tensor, of the shape ", FormatShape(x.shape()),
          ".");
  auto [entry, fresh] = graph.placed.try_emplace(x.known);
  if (fresh) entry->second = graph.AddConstants({x.known->begin(), x.known->end()});
  return Tensor(graph, entry->second, x.at).As(x.type);
}

ValueId Packed(Graph& graph, const Tensor& x, const Shape& order) {
  const Tensor nested = Placed(graph, Transpose(x, order));
  if (nested.at.IsAllOf(graph.values[nested.value].size)) return nested.value;
  FusedExpr copy;
  copy.results = {copy.Input(0)};
  return Map(graph, copy, {nested}, nested.shape())[0].value;
}

int64_t Position(int64_t index, int64_t size) {
  Require(-size <= index && index < size, "the index ", index, " is out of range for ", size, ".");
  return index < 0 ? index + size : index;
}

Shape BroadcastShape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return BroadcastShape(b, a);
  Shape shape = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = shape[a.size() - b.size() + i];
    Require(b[i] >= 0 && (size == b[i] || size == 1 || b[i] == 1), "the shapes ", FormatShape(a),
            " and ", FormatShape(b),
            " do not fit. Check the layer's size against the data's shape.");
    if (size == 1) size = b[i];
  }
  return shape;
}

Tensor Broadcast(const Tensor& x, const Shape& shape) {
  Require(BroadcastShape(x.shape(), shape) == shape, "the shape ", FormatShape(x.shape()),
          " does not fit ", FormatShape(shape), ".");
  return x.Viewed(x.at.Broadcast(shape));
}

Tensor Transpose(const Tensor& x, const Shape& order) {
  const Shape axes = Sequence(x.rank());
  Require(std::is_permutation(order.begin(), order.end(), axes.begin(), axes.end()),
          "it cannot put the axes of the shape ", FormatShape(x.shape()), " in the order ",
          absl::StrJoin(order, ", "), ".");
  return x.Viewed(x.at.Permuted(order));
}

Tensor MoveAxis(const Tensor& x, int64_t from, int64_t to) {
  Shape order = Sequence(x.rank());
  from = Position(from, x.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + Position(to, x.rank()), from);
  return Transpose(x, order);
}

Tensor Reshape(const Tensor& x, const Shape& shape) {
  Require(Volume(shape) == x.size(), "it cannot turn the shape ", FormatShape(x.shape()), " into ",
          FormatShape(shape), ". Check its sizes against the data's shape.");
  if (std::optional<Strided> view = x.at.Reshaped(shape)) return x.Viewed(*std::move(view));
  if (x.has_parts()) return FromParts(Reshape(PartsOf(x), Appended(shape, kIntegerParts)), x.type);
  if (x.known) return Tensor::Known(shape, x.Numbers(), x.type);
  Tensor copy = x.Viewed(Strided::Contiguous(shape));
  copy.value = Packed(*x.graph, x);
  return copy;
}

Tensor Unsqueezed(const Tensor& x, int64_t axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + axis, 1);
  return Reshape(x, shape);
}

Tensor Slice(const Tensor& x, int64_t axis, int64_t first, int64_t count, int64_t step) {
  Strided view = x.at;
  view.offset += first * view.strides[axis];
  view.shape[axis] = count;
  if (count > 1) view.strides[axis] *= step;
  Tensor part = x.Viewed(std::move(view));
  if (part.size() < x.size()) part.field = -1;
  return part;
}

Tensor WithoutRepeats(const Tensor& x) {
  Strided view = x.at;
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    if (view.Repeats(axis)) view.shape[axis] = 1;
  }
  return x.Viewed(std::move(view));
}

Tensor Apply(Fn fn, const std::vector<Tensor>& operands) {
  Shape shape;
  Shape distinct;  // What all operands merely repeat is computed once.
  Graph* graph = nullptr;
  for (const Tensor& operand : operands) {
    shape = BroadcastShape(shape, operand.shape());
    if (!operand.known) graph = operand.graph;
  }
  if (Volume(shape) == 0) return Tensor::Known(shape, {}, TypeOf(fn, operands));
  if (std::optional<Tensor> exact = ApplyToIntegers(fn, operands)) return *std::move(exact);
  distinct.assign(shape.size(), 1);
  for (const Tensor& operand : operands)
    distinct = BroadcastShape(distinct, WithoutRepeats(operand).shape());
  std::vector<Tensor> inputs;
  inputs.reserve(operands.size());
  for (const Tensor& operand : operands)
    inputs.push_back(Broadcast(WithoutRepeats(operand), distinct));
  if (graph == nullptr) return Broadcast(Fold(fn, inputs), shape);

  const Shape order = OrderFor(inputs);
  FusedExpr expr;
  FusedExpr::Step step = {fn};
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = Transpose(inputs[i], order);
    step.operands[i] = expr.Input(static_cast<int>(i));
  }
  expr.results = {expr.Add(step)};
  const Tensor result = Map(*graph, expr, inputs, inputs[0].shape())[0];
  return Broadcast(result.Viewed(Strided::InOrder(distinct, order)), shape)
      .As(TypeOf(fn, operands));
}

std::vector<Tensor> Map(Graph& graph, const FusedExpr& expr, const std::vector<Tensor>& inputs,
                        const Shape& shape) {
  Node node = {.op = Op::kMap};
  std::vector<Tensor> distinct;
  std::vector<int> steps;
  for (const Tensor& input : inputs) {
    if (input.known && WithoutRepeats(input).size() == 1) {
      steps.push_back(node.expr.Constant(static_cast<float>((*input.known)[input.at.offset])));
      continue;
    }
    const Tensor placed = Placed(graph, input);
    const auto same = std::find_if(distinct.begin(), distinct.end(), [&](const Tensor& other) {
      return other.value == placed.value && other.at == placed.at;
    });
    steps.push_back(node.expr.Input(static_cast<int>(same - distinct.begin())));
    if (same == distinct.end()) distinct.push_back(placed);
  }
  const std::vector<int> moved = node.expr.Inline(expr, steps);
  for (const int result : expr.results) node.expr.results.push_back(moved[result]);
  for (const int used : node.expr.Prune()) {
    node.inputs.push_back(distinct[used].value);
    node.views.push_back(distinct[used].at);
  }
  std::vector<Tensor> results;
  for (const ValueId id : Emit(graph, node, Shape(expr.results.size(), Volume(shape))))
    results.emplace_back(graph, id, Strided::Contiguous(shape));
  return results;
}

Tensor RandomLike(Graph& graph, const Tensor& x) {
  const int stream = graph.random_streams++;
  if (graph.fixed_draw) return Broadcast(*graph.fixed_draw, x.shape()).As(Element::kFloat);
  FusedExpr expr;
  expr.results = {expr.Add({.fn = Fn::kRandom, .tag = stream})};
  return Emit(graph, {.op = Op::kMap, .expr = expr}, Strided::InOrder(x.shape(), OrderFor({x})));
}

Tensor Softplus(const Tensor& x) {
  return Apply(Fn::kMax, {x, 0}) + Apply(Fn::kLog1p, {Apply(Fn::kExp, {0 - Apply(Fn::kAbs, {x})})});
}

}  // namespace ddp::engine
