#pragma once

#include <memory>
#include <vector>

#include "common/base/require.h"
#include "worker/engine/graph/graph.h"

// Building graphs. An operation on tensors that are known is done at once; one that only changes
// how a tensor is read makes a view; the rest append nodes. Errors are thrown as InputError.
namespace ddp::engine {

// Floats hold every whole number up to here.
inline constexpr int64_t kLargestIndex = int64_t{1} << 24;
inline constexpr int64_t kMaxAxes = 8;

struct Tensor {
  Tensor() = default;
  // A plain number, which takes the type of what it meets.
  Tensor(double number);  // NOLINT(google-explicit-constructor)
  Tensor(Graph& owner, ValueId id, Strided view) : at(std::move(view)), graph(&owner), value(id) {}
  static Tensor Known(const Shape& shape, std::vector<double> numbers, Element type);
  static Tensor KnownIntegers(const Shape& shape, const Shape& integers, Element type);
  static Tensor List(const Shape& integers);

  const Shape& shape() const { return at.shape; }
  int64_t rank() const { return at.rank(); }
  int64_t size() const { return at.size(); }
  // Of a known tensor, in row-major order.
  std::vector<double> Numbers() const;
  Shape Integers() const;
  bool has_parts() const { return part_stride != 0; }
  Tensor Viewed(Strided view) const;
  Tensor As(Element element) const;

  Strided at;
  Element type = Element::kFloat;
  // If an integer may need more than one float: how far apart its parts lie. `at` shows the first.
  int64_t part_stride = 0;
  // Either these two,
  Graph* graph = nullptr;
  ValueId value = kNoValue;
  // or this.
  std::shared_ptr<const std::vector<double>> known;
  int field = -1;  // Set if it shows the samples' field of that number, unchanged.
};

// Appends `node` with a new value of each size; 0 gives kNoValue. Returns those.
std::vector<ValueId> Emit(Graph& graph, Node node, const std::vector<int64_t>& sizes);
Tensor Emit(Graph& graph, Node node, const Strided& output);

// `x` in the graph, among its constants if it was known.
Tensor Placed(Graph& graph, const Tensor& x);
// A value that holds exactly `x`, with its axes nested in `order`. It copies only if it must.
ValueId Packed(Graph& graph, const Tensor& x, const Shape& order);
inline ValueId Packed(Graph& graph, const Tensor& x) {
  return Packed(graph, x, Sequence(x.rank()));
}

// ONNX counts negative positions from the end.
int64_t Position(int64_t index, int64_t size);
Shape BroadcastShape(const Shape& a, const Shape& b);

Tensor Broadcast(const Tensor& x, const Shape& shape);
Tensor Transpose(const Tensor& x, const Shape& order);
Tensor MoveAxis(const Tensor& x, int64_t from, int64_t to);
Tensor Reshape(const Tensor& x, const Shape& shape);
Tensor Unsqueezed(const Tensor& x, int64_t axis);
Tensor Slice(const Tensor& x, int64_t axis, int64_t first, int64_t count, int64_t step = 1);
// With size 1 along the axes where it only repeats.
Tensor WithoutRepeats(const Tensor& x);

Tensor Apply(Fn fn, const std::vector<Tensor>& operands);
// One tensor for each result, laid out in the order of `shape`, which all inputs have.
std::vector<Tensor> Map(Graph& graph, const FusedExpr& expr, const std::vector<Tensor>& inputs,
                        const Shape& shape);
Tensor RandomLike(Graph& graph, const Tensor& x);

inline Tensor operator+(const Tensor& a, const Tensor& b) { return Apply(Fn::kAdd, {a, b}); }
inline Tensor operator-(const Tensor& a, const Tensor& b) { return Apply(Fn::kSub, {a, b}); }
inline Tensor operator*(const Tensor& a, const Tensor& b) { return Apply(Fn::kMul, {a, b}); }
inline Tensor operator/(const Tensor& a, const Tensor& b) { return Apply(Fn::kDiv, {a, b}); }
inline Tensor operator<(const Tensor& a, const Tensor& b) { return Apply(Fn::kLess, {a, b}); }
inline Tensor Equal(const Tensor& a, const Tensor& b) { return Apply(Fn::kEqual, {a, b}); }
inline Tensor Where(const Tensor& condition, const Tensor& a, const Tensor& b) {
  return Apply(Fn::kWhere, {condition, a, b});
}
// The value of the first, with the gradient of the second.
inline Tensor Surrogate(const Tensor& value, const Tensor& gradient) {
  return Apply(Fn::kSurrogate, {value, gradient});
}
inline Tensor Detach(const Tensor& x) { return x.type == Element::kFloat ? Surrogate(x, 0) : x; }
// log(1 + exp(x)), without overflow.
Tensor Softplus(const Tensor& x);

}  // namespace ddp::engine
