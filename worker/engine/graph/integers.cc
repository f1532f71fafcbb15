#include "worker/engine/graph/integers.h"

#include <algorithm>
#include <bit>
#include <span>

#include "common/base/text.h"
#include "worker/engine/graph/along_axes.h"

namespace ddp::engine {
namespace {

// A plain number may be too large for one float.
Tensor Exact(const Tensor& x) {
  if (!x.known || x.has_parts() || x.size() != 1) return x;
  return Tensor::Known(x.shape(), x.Numbers(), Element::kInt64);
}

Tensor FoldIntegers(Fn fn, Element type, const Tensor& a, const Tensor& b) {
  Shape results = a.Integers();
  const Shape others = b.Integers();
  for (size_t i = 0; i < results.size(); ++i) {
    if (Divides(fn) && others[i] == 0) Refuse("it divides an integer by 0.");
    results[i] = EvaluateInteger(fn, type, results[i], others[i]);
  }
  return Tensor::KnownIntegers(a.shape(), results, Compares(fn) ? Element::kBool : type);
}

Tensor MapIntegers(Fn fn, Element type, const Tensor& a, const Tensor& b) {
  const Shape shape = BroadcastShape(a.shape(), b.shape());
  const Shape distinct = BroadcastShape(WithoutRepeats(a).shape(), WithoutRepeats(b).shape());
  const Tensor left = Broadcast(WithoutRepeats(Exact(a)), distinct);
  const Tensor right = Broadcast(WithoutRepeats(Exact(b)), distinct);
  if (a.known && b.known) return Broadcast(FoldIntegers(fn, type, left, right), shape);

  Graph& graph = *(a.known ? b : a).graph;
  const auto parts = [](const Tensor& x) { return x.has_parts() ? kIntegerParts : 1; };
  const auto packed = [&](const Tensor& x) {
    return Packed(graph, x.has_parts() ? PartsOf(x) : x);
  };
  const bool is_small = Compares(fn) || type <= Element::kInt16;
  const Node node = {.op = Op::kIntegerMap,
                     .inputs = {packed(left), packed(right)},
                     .integers = {static_cast<int32_t>(fn), type, parts(left), parts(right),
                                  is_small ? 1 : kIntegerParts}};
  const Element result = Compares(fn) ? Element::kBool : type;
  return Broadcast(
      is_small
          ? Emit(graph, node, Strided::Contiguous(distinct)).As(result)
          : FromParts(Emit(graph, node, Strided::Contiguous(Appended(distinct, kIntegerParts))),
                      result),
      shape);
}

}  // namespace

Tensor PartsOf(const Tensor& x) {
  const Tensor exact = Exact(x);
  if (!exact.has_parts()) {
    const Tensor first = Unsqueezed(exact.As(Element::kFloat), x.rank());
    return Concat({first, Broadcast(0, Appended(x.shape(), kIntegerParts - 1))}, x.rank());
  }
  Strided view = exact.at;
  view.shape.push_back(kIntegerParts);
  view.strides.push_back(exact.part_stride);
  return exact.As(Element::kFloat).Viewed(view);
}

Tensor FromParts(const Tensor& parts, Element type) {
  // A stride of 0 would say that it has no parts.
  if (parts.at.Repeats(parts.rank() - 1))
    return FromParts(parts * Tensor::Known({kIntegerParts}, {1, 1, 1}, Element::kFloat), type);
  Strided view = parts.at;
  view.shape.pop_back();
  view.strides.pop_back();
  Tensor x = parts.Viewed(view).As(type);
  if (x.size() > 0) x.part_stride = parts.at.strides.back();
  return x;
}

std::optional<Tensor> ApplyToIntegers(Fn fn, const std::vector<Tensor>& operands) {
  Element type = Element::kBool;
  for (const Tensor& operand : std::span(operands).subspan(fn == Fn::kWhere ? 1 : 0))
    type = std::max(type, operand.type);
  const bool on_bits = fn >= Fn::kBitAnd && fn <= Fn::kShiftRight;
  Require(!on_bits || type != Element::kFloat, "it needs integers.");
  if (!IsInteger(type) && !on_bits) return std::nullopt;
  const Tensor& a = operands[0];
  if (fn == Fn::kFloor || fn == Fn::kRound || fn == Fn::kTrunc) return a;
  if (on_bits || Divides(fn) || fn == Fn::kAdd || fn == Fn::kSub || fn == Fn::kMul ||
      fn == Fn::kPow) {
    return MapIntegers(fn, type, a, operands[1]);
  }
  // The rest only choose among their operands, or compare them.
  if (std::ranges::none_of(operands, &Tensor::has_parts)) return std::nullopt;
  if (Compares(fn) || fn == Fn::kMax || fn == Fn::kMin)
    return MapIntegers(fn, type, a, operands[1]);
  if (fn == Fn::kRelu) return Apply(Fn::kMax, {a, 0});
  if (fn == Fn::kAbs) return Apply(Fn::kMax, {a, 0 - a});
  if (fn == Fn::kClamp) return Apply(Fn::kMin, {Apply(Fn::kMax, {a, operands[1]}), operands[2]});
  if (fn != Fn::kWhere) return std::nullopt;
  const Tensor condition = Unsqueezed(a.As(Element::kBool), a.rank());
  return FromParts(Where(condition, PartsOf(operands[1]), PartsOf(operands[2])), type);
}

Tensor Convert(const Tensor& x, Element to) {
  if (to == x.type) return x;
  if (to == Element::kBool) return Apply(Fn::kNotEqual, {x.As(Element::kFloat), 0});
  if (to == Element::kFloat || x.type == Element::kBool) return x.As(to);
  Tensor whole = (x.type == Element::kFloat ? Apply(Fn::kTrunc, {x}) : x).As(to);
  if (to >= Element::kUint64) return whole;
  whole = whole + 0;  // It wraps around.
  whole.field = to == Element::kInt32 ? x.field : -1;
  return whole;
}

Tensor SumByDigits(const Tensor& x, int64_t terms,
                   const std::function<Tensor(const Tensor&)>& sum) {
  Require(terms <= kLargestIndex / 2, "it adds ", WithCommas(terms), " integers; the limit is ",
          WithCommas(kLargestIndex / 2), ".");
  const int width =
      std::bit_width(static_cast<uint64_t>(kLargestIndex / std::max<int64_t>(terms, 1))) - 1;
  Shape places;
  for (int place = 0; place < 64; place += width) places.push_back(place);
  const Tensor shifts = Tensor::List(places);
  const Tensor shifted = Apply(Fn::kShiftRight, {Unsqueezed(x, x.rank()), shifts});
  const Tensor digits = Apply(Fn::kBitAnd, {shifted, std::ldexp(1, width) - 1});
  const Tensor sums = sum(digits.As(Element::kFloat)).As(Element::kInt64);
  const Tensor total = Combine(Fn::kAdd, Apply(Fn::kShiftLeft, {sums, shifts}), {sums.rank() - 1});
  return Convert(Reshape(total, {total.shape().begin(), total.shape().end() - 1}), x.type);
}

}  // namespace ddp::engine
