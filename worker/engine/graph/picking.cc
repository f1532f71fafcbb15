#include "worker/engine/graph/picking.h"

#include <algorithm>
#include <numeric>

#include "common/base/text.h"
#include "worker/engine/graph/along_axes.h"
#include "worker/engine/graph/integers.h"

namespace ddp::engine {
namespace {

Tensor AsSlab(const Tensor& x, int64_t axis) {
  const Slab slab = SlabOf(x.shape(), Sequence(x.rank()), axis);
  return Reshape(x, {slab.outer, slab.length, slab.inner});
}

// Along a new last axis.
Tensor Repeated(const Tensor& x, int64_t count) {
  return Broadcast(Unsqueezed(x, x.rank()), Appended(x.shape(), count));
}

void RequireWithin(const Tensor& table, int64_t axis, const Tensor& indices) {
  for (int64_t other = 0; other < table.rank(); ++other) {
    Require(indices.rank() == table.rank() &&
                (other == axis || indices.shape()[other] <= table.shape()[other]),
            "indices of the shape ", FormatShape(indices.shape()), " do not fit the shape ",
            FormatShape(table.shape()), ".");
  }
}

// Those that come from the samples are checked once the graph is whole.
void CheckIndices(const Tensor& indices, int64_t length, bool folds) {
  Require(folds || length <= kLargestIndex, "it looks into ", WithCommas(length),
          " entries; the limit is ", WithCommas(kLargestIndex), ".");
  if (indices.known) {
    for (const int64_t index : WithoutRepeats(indices).Integers()) Position(index, length);
  } else if (indices.field >= 0) {
    int64_t& limit = indices.graph->index_limits.try_emplace(indices.field, length).first->second;
    limit = std::min(limit, length);
  }
}

// `indices` is [outer, picks, inner].
Tensor Pick(const Tensor& table, int64_t axis, const Tensor& indices, const Shape& shape) {
  const Slab slab = SlabOf(table.shape(), Sequence(table.rank()), axis);
  if (Volume(shape) == 0) return Tensor::Known(shape, {}, table.type);
  CheckIndices(indices, slab.length, table.known && indices.known);
  if (table.known && indices.known) {
    const std::vector<double> from = table.Numbers();
    std::vector<double> picked = indices.Numbers();
    for (int64_t i = 0; i < std::ssize(picked); ++i) {
      const int64_t outer = i / (indices.size() / slab.outer);
      const int64_t index = Position(static_cast<int64_t>(picked[i]), slab.length);
      picked[i] = from[(outer * slab.length + index) * slab.inner + i % slab.inner];
    }
    return Tensor::Known(shape, std::move(picked), table.type);
  }
  Graph& graph = *(table.known ? indices : table).graph;
  const Tensor placed = Placed(graph, indices);
  const Node node = {.op = Op::kGather,
                     .inputs = {Packed(graph, table), placed.value},
                     .views = {placed.at},
                     .slab = slab};
  return Emit(graph, node, Strided::Contiguous(shape)).As(table.type);
}

// What the updates of each place come to by themselves. The tensors have one shape.
Tensor Spread(const Tensor& updates, int64_t axis, const Tensor& indices, int64_t length,
              Fn combine) {
  const Shape shape = With(updates.shape(), axis, length);
  const Slab slab = SlabOf(shape, Sequence(updates.rank()), axis);
  const Tensor picks = AsSlab(indices, axis);
  CheckIndices(picks, length, updates.known && indices.known);
  if (updates.known && indices.known) {
    std::vector<double> table = Broadcast(NeutralOf(combine), shape).Numbers();
    const std::vector<double> terms = updates.Numbers();
    const Shape rows = picks.Integers();
    for (int64_t i = 0; i < picks.size(); ++i) {
      const int64_t outer = i / (picks.size() / slab.outer);
      double& to =
          table[(outer * length + Position(rows[i], length)) * slab.inner + i % slab.inner];
      to = static_cast<float>(EvaluateBasic(combine, to, terms[i], 0.0));
    }
    return Tensor::Known(shape, std::move(table), Element::kFloat);
  }
  Graph& graph = *(updates.known ? indices : updates).graph;
  const Tensor placed = Placed(graph, picks);
  const Node node = {.op = Op::kScatter,
                     .inputs = {Packed(graph, updates), placed.value},
                     .views = {placed.at},
                     .slab = slab,
                     .combine = combine};
  return Emit(graph, node, Strided::Contiguous(shape));
}

// The three tensors differ in size along `axis` alone.
class Scatterer {
 public:
  Scatterer(const Tensor& table, int64_t axis, const Tensor& indices)
      : table_(table), axis_(axis), indices_(indices) {}

  Tensor Replace(const Tensor& updates) const {
    Tensor distinct = indices_;
    for (int64_t other = 0; other < distinct.rank(); ++other) {
      if (other != axis_ && distinct.at.Repeats(other)) distinct = Slice(distinct, other, 0, 1);
    }
    const Tensor hit =
        Spread(Broadcast(1, distinct.shape()), axis_, distinct, length(), Fn::kReplace);
    const Tensor replaced =
        updates.has_parts() ? FromParts(OnLastAxisToo(PartsOf(updates), Fn::kReplace), updates.type)
                            : Combined(updates, Fn::kReplace).As(updates.type);
    return Where(hit.As(Element::kBool), replaced, table_);
  }

  Tensor Add(const Tensor& updates) const {
    if (!IsInteger(updates.type)) return table_ + Combined(updates, Fn::kAdd).As(updates.type);
    return table_ + SumByDigits(updates, updates.shape()[axis_], [&](const Tensor& digits) {
             return OnLastAxisToo(digits, Fn::kAdd);
           });
  }

  // Those that tie share the gradient evenly.
  Tensor Extreme(const Tensor& updates, Fn combine) const {
    const Tensor best = Apply(combine, {table_.As(Element::kFloat), Combined(updates, combine)});
    const Tensor stays = Equal(table_, best);
    const Tensor wins = Equal(updates, GatherElements(best, axis_, indices_));
    const Tensor sum = Where(stays, table_, 0) + Combined(Where(wins, updates, 0), Fn::kAdd);
    return Surrogate(best, sum / (stays + Combined(wins, Fn::kAdd)));
  }

  // A factor's gradient is the product of the others, which a division gives unless it is 0.
  Tensor Multiply(const Tensor& updates) const {
    const Tensor is_zero = Equal(updates, 0);
    const Tensor factors = Where(is_zero, 1, updates);
    const Tensor product = Detach(Combined(factors, Fn::kMul));
    const Tensor live = Surrogate(product, product * Combined(factors / Detach(factors), Fn::kAdd));
    const Tensor zeros = Combined(is_zero, Fn::kAdd);
    const Tensor lone_zero = Combined(Where(is_zero, updates, 0), Fn::kAdd) * Equal(zeros, 1);
    return table_ * live * (Equal(zeros, 0) + lone_zero);
  }

 private:
  int64_t length() const { return table_.shape()[axis_]; }
  Tensor Combined(const Tensor& updates, Fn combine) const {
    return Spread(updates, axis_, indices_, length(), combine);
  }
  Tensor OnLastAxisToo(const Tensor& updates, Fn combine) const {
    return Spread(updates, axis_, Repeated(indices_, updates.shape().back()), length(), combine);
  }

  const Tensor& table_;
  int64_t axis_;
  const Tensor& indices_;
};

}  // namespace

Tensor Gather(const Tensor& table, int64_t axis, const Tensor& indices) {
  if (table.has_parts()) return FromParts(Gather(PartsOf(table), axis, indices), table.type);
  const auto shape_for = [&](const Tensor& picks) {
    Shape shape = table.shape();
    shape.insert(shape.erase(shape.begin() + axis), picks.shape().begin(), picks.shape().end());
    return shape;
  };
  const Tensor distinct = WithoutRepeats(indices);
  const int64_t length = table.shape()[axis];
  // A run of neighbours, such as the positions of a sequence, is a view.
  if (distinct.known && distinct.size() > 0) {
    const std::vector<double> numbers = distinct.Numbers();
    const int64_t first =
        Position(static_cast<int64_t>(std::clamp(numbers[0], -0x1p62, 0x1p62)), length);
    const auto gap = [](double a, double b) { return b != a + 1 || b == 0; };
    if (first + distinct.size() <= length &&
        std::adjacent_find(numbers.begin(), numbers.end(), gap) == numbers.end()) {
      const Tensor run = Slice(table, axis, first, distinct.size());
      return Broadcast(Reshape(run, shape_for(distinct)), shape_for(indices));
    }
  }
  const Slab slab = SlabOf(table.shape(), Sequence(table.rank()), axis);
  const Tensor spread = Broadcast(Reshape(distinct, {1, distinct.size(), 1}),
                                  {slab.outer, distinct.size(), slab.inner});
  return Broadcast(Pick(table, axis, spread, shape_for(distinct)), shape_for(indices));
}

Tensor GatherElements(const Tensor& table, int64_t axis, const Tensor& indices) {
  RequireWithin(table, axis, indices);
  if (table.has_parts())
    return FromParts(GatherElements(PartsOf(table), axis, Repeated(indices, kIntegerParts)),
                     table.type);
  Tensor part = table;
  for (int64_t other = 0; other < table.rank(); ++other) {
    if (other != axis) part = Slice(part, other, 0, indices.shape()[other]);
  }
  return Pick(part, axis, AsSlab(indices, axis), indices.shape());
}

Tensor ScatterElements(const Tensor& table, int64_t axis, const Tensor& indices,
                       const Tensor& updates, Fn combine) {
  RequireWithin(table, axis, indices);
  if (indices.size() == 0 || table.size() == 0) return table;
  Tensor used = updates;
  for (int64_t other = 0; other < table.rank(); ++other) {
    const int64_t count = indices.shape()[other];
    Require(updates.rank() == table.rank() && count <= updates.shape()[other],
            "it has too few updates for indices of the shape ", FormatShape(indices.shape()), ".");
    used = Slice(used, other, 0, count);
    if (other == axis || count == table.shape()[other]) continue;
    return Concat({ScatterElements(Slice(table, other, 0, count), axis, indices, updates, combine),
                   Slice(table, other, count, table.shape()[other] - count)},
                  other);
  }
  const Scatterer scatterer(table, axis, indices);
  if (combine == Fn::kReplace) return scatterer.Replace(used);
  if (combine == Fn::kAdd) return scatterer.Add(used);
  used = used.As(Element::kFloat);
  return (combine == Fn::kMul ? scatterer.Multiply(used) : scatterer.Extreme(used, combine))
      .As(table.type);
}

Tensor TopIndices(const Tensor& x, int64_t axis, int64_t count, bool largest) {
  const int64_t length = x.shape()[axis];
  Require(count >= 0 && count <= length && length <= kLargestIndex, "it cannot take ", count,
          " of ", WithCommas(length), " elements.");
  const Tensor rows = MoveAxis(x, axis, -1);
  const Shape shape = With(rows.shape(), x.rank() - 1, count);
  const Tensor keys = rows.has_parts() ? PartsOf(rows) : rows;
  if (Volume(shape) == 0) return Tensor::Known(With(x.shape(), axis, count), {}, Element::kInt64);
  const Slab slab = {x.size() / length, length, keys.size() / x.size()};
  if (!x.known) {
    const Node node = {
        .op = Op::kTopK, .inputs = {Packed(*x.graph, keys)}, .slab = slab, .largest = largest};
    return MoveAxis(Emit(*x.graph, node, Strided::Contiguous(shape)), -1, axis).As(Element::kInt64);
  }
  const std::vector<double> numbers = keys.Numbers();
  std::vector<float> found(Volume(shape));
  RankRows(slab, count, largest, std::vector<float>(numbers.begin(), numbers.end()).data(),
           found.data());
  return MoveAxis(Tensor::Known(shape, {found.begin(), found.end()}, Element::kInt64), -1, axis);
}

void RankRows(const Slab& slab, int64_t count, bool largest, const float* x, float* indices) {
  std::vector<int> order(slab.length);
  for (int64_t row = 0; row < slab.outer; ++row, x += slab.length * slab.inner) {
    const auto at = [&](int i, int part) { return x[i * slab.inner + part]; };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + count, [&](int i, int j) {
      return RanksBefore(at, static_cast<int>(slab.inner), largest, i, j);
    });
    indices = std::copy_n(order.begin(), count, indices);
  }
}

}  // namespace ddp::engine
