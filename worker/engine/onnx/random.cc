// Import rules for the operators that draw random numbers.

#include <numbers>

#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

Tensors Dropout(Importer& in) {
  const double ratio = in.Number(1, 0.5);
  // PyTorch gives a ratio without a training_mode only for attention that trains.
  const bool active = in.Number(2, in.from_pytorch() && in.Has(1) ? 1 : 0) != 0;
  if (!active || ratio == 0) return {in[0], Broadcast(1, in[0].shape())};
  Require(ratio > 0 && ratio <= 1, "its ratio of ", ratio, " is not between 0 and 1.");
  const Tensor draw = RandomLike(in.graph(), in[0]);
  // PyTorch keeps an element for a low draw.
  const Tensor kept = Apply(Fn::kLessOrEqual, {ratio, in.graph().fixed_draw ? 1 - draw : draw});
  return {in[0] * (kept * (ratio < 1 ? 1 / (1 - ratio) : 0)), kept};
}

Tensor UniformLike(const Importer& in, const Tensor& like) {
  const double low = in.Float("low", 0);
  return RandomLike(in.graph(), like) * (in.Float("high", 1) - low) + low;
}

// By Box and Muller's transform.
Tensor Normal(const Importer& in, const Tensor& like) {
  const Tensor radius =
      Apply(Fn::kSqrt, {Apply(Fn::kLog, {1 - RandomLike(in.graph(), like)}) * -2});
  const Tensor angle = RandomLike(in.graph(), like) * (2 * std::numbers::pi);
  return radius * Apply(Fn::kCos, {angle}) * in.Float("scale", 1) + in.Float("mean", 0);
}

Tensor OfItsShape(const Importer& in) { return Broadcast(0, in.Ints("shape", {})); }

Tensor Bernoulli(Importer& in) { return (RandomLike(in.graph(), in[0]) < in[0]).As(in[0].type); }

}  // namespace

ImportRules RandomRules() {
  return {{"Bernoulli", Bernoulli},
          {"Dropout", Dropout},
          {"RandomNormal", [](Importer& in) { return Normal(in, OfItsShape(in)); }},
          {"RandomNormalLike", [](Importer& in) { return Normal(in, in[0]); }},
          {"RandomUniform", [](Importer& in) { return UniformLike(in, OfItsShape(in)); }},
          {"RandomUniformLike", [](Importer& in) { return UniformLike(in, in[0]); }}};
}

}  // namespace ddp::engine
