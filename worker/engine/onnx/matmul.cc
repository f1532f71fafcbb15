// Import rules for matrix products and attention.

#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

Tensor Flipped(const Tensor& x) { return MoveAxis(x, -1, -2); }
Tensor Scaled(const Tensor& x, double factor) { return factor == 1 ? x : x * factor; }

Tensor Gemm(Importer& in) {
  Require(in[0].rank() == 2 && in[1].rank() == 2, "it needs matrices, not the shapes ",
          FormatShape(in[0].shape()), " and ", FormatShape(in[1].shape()), ".");
  Tensor product = Scaled(MatMul(in.graph(), in.Int("transA", 0) != 0 ? Flipped(in[0]) : in[0],
                                 in.Int("transB", 0) != 0 ? Flipped(in[1]) : in[1]),
                          in.Float("alpha", 1));
  if (!in.Has(2)) return product;
  return product + Broadcast(Scaled(in[2], in.Float("beta", 1)), product.shape());
}

// [batch, position, heads * width] as [batch, heads, position, width].
Tensor WithHeads(const Tensor& x, int64_t heads) {
  if (x.rank() == 4) return x;
  Require(x.rank() == 3 && heads > 0, "it needs four axes, or three and a number of heads.");
  return MoveAxis(Reshape(x, {x.shape()[0], x.shape()[1], heads, x.shape()[2] / heads}), 2, 1);
}

Tensor LikeInput(const Tensor& y, const Tensor& input) {
  if (input.rank() == 4) return y;
  return Reshape(MoveAxis(y, 1, 2), {y.shape()[0], y.shape()[2], y.shape()[1] * y.shape()[3]});
}

// Several query heads may share one head of keys and values.
Tensor Shared(const Tensor& x, int64_t heads) {
  const Shape& s = x.shape();
  Require(s[1] > 0, "it has no heads.");
  return Reshape(
      Broadcast(Reshape(x, {s[0], s[1], 1, s[2], s[3]}), {s[0], s[1], heads / s[1], s[2], s[3]}),
      {s[0], heads, s[2], s[3]});
}

Tensor Attention(Importer& in) {
  Require(!in.Has(4) && !in.Has(5) && !in.Has(6),
          "a key-value cache is not supported. Export the model with use_cache=False.");
  constexpr double kNever = -std::numeric_limits<double>::infinity();
  Graph& graph = in.graph();
  const Tensor queries = WithHeads(in[0], in.Int("q_num_heads", 0));
  const int64_t heads = queries.shape()[1];
  const Tensor keys = Shared(WithHeads(in[1], in.Int("kv_num_heads", 0)), heads);
  const Tensor values = Shared(WithHeads(in[2], in.Int("kv_num_heads", 0)), heads);
  Tensor scores = MatMul(graph, queries, Flipped(keys)) *
                  in.Float("scale", 1 / std::sqrt(static_cast<float>(queries.shape()[3])));
  if (const double cap = in.Float("softcap", 0); cap > 0)
    scores = Apply(Fn::kTanh, {scores / cap}) * cap;
  if (in.Has(3))
    scores = in[3].type == Element::kBool ? Where(in[3], scores, kNever) : scores + in[3];
  if (in.Int("is_causal", 0) != 0) {
    scores = Where(Positions(scores.shape()[2], 0, 2) < Positions(scores.shape()[3], 1, 2), kNever,
                   scores);
  }
  Tensor shares = Softmax(graph, scores, 3, false);
  // A row that is masked throughout attends to nothing.
  if (in.Has(3)) shares = Where(Apply(Fn::kNotEqual, {shares, shares}), 0, shares);
  return LikeInput(MatMul(graph, shares, values), in[0]);
}

}  // namespace

ImportRules MatmulRules() {
  return {{"Attention", Attention}, {"Gemm", Gemm}, {"MatMul", [](Importer& in) {
                                                       return MatMul(in.graph(), in[0], in[1]);
                                                     }}};
}

}  // namespace ddp::engine
