// Import rules for the operators that work on each element alone.

#include <numbers>

#include "worker/engine/graph/integers.h"
#include "worker/engine/onnx/importer.h"
#include "worker/engine/onnx/tensors.h"

namespace ddp::engine {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor Call(Fn fn, const Tensor& x) { return Apply(fn, {x}); }
Tensor Not(const Tensor& x) { return Equal(x, 0); }
Tensor Clamp(const Tensor& x, double low, double high) { return Apply(Fn::kClamp, {x, low, high}); }

ImportRule Unary(Fn fn) {
  return [fn](Importer& in) { return Call(fn, in[0]); };
}

ImportRule Chain(Fn fn) {
  return [fn](Importer& in) {
    const Tensors all = in.All();
    Tensor result = all[0];
    for (size_t i = 1; i < all.size(); ++i) result = Apply(fn, {result, all[i]});
    return result;
  };
}

Tensor Pow(Importer& in) {
  if (IsInteger(in[0].type) && IsInteger(in[1].type))
    return Convert(Apply(Fn::kPow, {in[0], in[1]}), in[0].type);
  const Tensor x = in[0].As(Element::kFloat);
  const double exponent =
      in[1].known && in[1].size() == 1 && in[1].rank() <= x.rank() ? in.Number(1, 0) : 0;
  const Tensor y = exponent == 2      ? x * x
                   : exponent == 3    ? x * x * x
                   : exponent == 0.5  ? Call(Fn::kSqrt, x)
                   : exponent == -0.5 ? 1 / Call(Fn::kSqrt, x)
                                      : Apply(Fn::kPow, {x, in[1]});
  return Convert(y, in[0].type);
}

// Without `fmod`, the result has the divisor's sign.
Tensor Mod(Importer& in) {
  Tensor rest = Apply(Fn::kFmod, {in[0], in[1]});
  if (in.Int("fmod", 0) != 0) return rest;
  return Where(Where(in[1] < 0, 0 < rest, rest < 0), rest + in[1], rest);
}

Tensor Clip(Importer& in) {
  const Tensor low = in.Optional(1).value_or(in.Float("min", -kInfinity));
  const Tensor high = in.Optional(2).value_or(in.Float("max", kInfinity));
  return low.known && high.known ? Apply(Fn::kClamp, {in[0], low, high})
                                 : Apply(Fn::kMin, {Apply(Fn::kMax, {in[0], low}), high});
}

Tensor Gelu(Importer& in) {
  const Tensor& x = in[0];
  const double root = std::numbers::sqrt2;
  if (in.Text("approximate", "none") != "tanh")
    return x * (0.5 + 0.5 * Call(Fn::kErf, x * (1 / root)));
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const double scale = 2 * root * std::numbers::inv_sqrtpi;
  return x * Call(Fn::kSigmoid, x * (scale + scale * 0.044715 * (x * x)));
}

// The branch that is not taken must stay finite, or its gradient of 0 would turn into NaN.
Tensor Elu(const Tensor& x, double alpha, double width = 1) {
  const Tensor positive = 0 < x;
  return Where(positive, x, alpha * (Call(Fn::kExp, Where(positive, 0, x) / width) - 1));
}

// PyTorch's logsigmoid arrives as two operators, of which the first underflows.
Tensor Logarithm(Importer& in) {
  const MaybeTensor logit = in.Has(0) ? in.Behind(0, "Sigmoid") : std::nullopt;
  return logit ? 0 - Softplus(0 - *logit) : Call(Fn::kLog, in[0]);
}

Tensor BitShift(Importer& in) {
  return Apply(in.Text("direction", "") == "LEFT" ? Fn::kShiftLeft : Fn::kShiftRight,
               {in[0], in[1]});
}

Tensor IsInf(Importer& in) {
  return Equal(in[0], kInfinity) * (in.Int("detect_positive", 1) != 0) +
         Equal(in[0], -kInfinity) * (in.Int("detect_negative", 1) != 0);
}

ImportRules Arithmetic() {
  return {
      {"Abs", Unary(Fn::kAbs)},
      {"Add", Chain(Fn::kAdd)},
      {"And", Chain(Fn::kMul)},
      {"BitShift", BitShift},
      {"BitwiseAnd", Chain(Fn::kBitAnd)},
      {"BitwiseNot",
       [](Importer& in) {
         return Apply(Fn::kBitXor, {in[0], -1});
       }},
      {"BitwiseOr", Chain(Fn::kBitOr)},
      {"BitwiseXor", Chain(Fn::kBitXor)},
      {"Cast",
       [](Importer& in) { return Convert(in[0], ElementOf(in.Int("to", 0), "its result")); }},
      {"CastLike", [](Importer& in) { return Convert(in[0], in[1].type); }},
      {"Ceil", [](Importer& in) { return 0 - Call(Fn::kFloor, 0 - in[0]); }},
      {"Clip", Clip},
      {"Cos", Unary(Fn::kCos)},
      {"Div", Chain(Fn::kDiv)},
      {"Equal", Chain(Fn::kEqual)},
      {"Erf", Unary(Fn::kErf)},
      {"Exp", Unary(Fn::kExp)},
      {"Floor", Unary(Fn::kFloor)},
      {"Greater", [](Importer& in) { return in[1] < in[0]; }},
      {"GreaterOrEqual",
       [](Importer& in) {
         return Apply(Fn::kLessOrEqual, {in[1], in[0]});
       }},
      {"IsInf", IsInf},
      {"IsNaN",
       [](Importer& in) {
         return Apply(Fn::kNotEqual, {in[0], in[0]});
       }},
      {"Less", Chain(Fn::kLess)},
      {"LessOrEqual", Chain(Fn::kLessOrEqual)},
      {"Log", Logarithm},
      {"Max", Chain(Fn::kMax)},
      {"Mean", [](Importer& in) { return Chain(Fn::kAdd)(in).all[0] / in.node().input_size(); }},
      {"Min", Chain(Fn::kMin)},
      {"Mod", Mod},
      {"Mul", Chain(Fn::kMul)},
      {"Neg", [](Importer& in) { return in[0] * -1; }},
      {"Not", [](Importer& in) { return Not(in[0]); }},
      {"Or", Chain(Fn::kMax)},
      {"Pow", Pow},
      {"Reciprocal", [](Importer& in) { return 1 / in[0]; }},
      {"Round", Unary(Fn::kRound)},
      {"Sign", [](Importer& in) { return ((0 < in[0]) - (in[0] < 0)).As(in[0].type); }},
      {"Sin", Unary(Fn::kSin)},
      {"Sqrt", Unary(Fn::kSqrt)},
      {"Sub", Chain(Fn::kSub)},
      {"Sum", Chain(Fn::kAdd)},
      {"Tan", [](Importer& in) { return Call(Fn::kSin, in[0]) / Call(Fn::kCos, in[0]); }},
      {"Where", [](Importer& in) { return Where(in[0], in[1], in[2]); }},
      {"Xor", Chain(Fn::kNotEqual)},
      {"ddpctl.StopGradient", [](Importer& in) { return Detach(in[0]); }},
  };
}

}  // namespace

ImportRules ElementwiseRules() {
  ImportRules rules = {
      {"Celu", [](Importer& in) { return Elu(in[0], in.Float("alpha", 1), in.Float("alpha", 1)); }},
      {"Elu", [](Importer& in) { return Elu(in[0], in.Float("alpha", 1)); }},
      {"Gelu", Gelu},
      {"HardSigmoid",
       [](Importer& in) {
         return Clamp(in[0] * in.Float("alpha", 0.2F) + in.Float("beta", 0.5), 0, 1);
       }},
      {"HardSwish", [](Importer& in) { return in[0] * Clamp(in[0] / 6 + 0.5, 0, 1); }},
      {"LeakyRelu",
       [](Importer& in) { return Where(0 < in[0], in[0], in[0] * in.Float("alpha", 0.01F)); }},
      {"Mish", [](Importer& in) { return in[0] * Call(Fn::kTanh, Softplus(in[0])); }},
      {"PRelu", [](Importer& in) { return Where(0 < in[0], in[0], in[0] * in[1]); }},
      {"Relu", Unary(Fn::kRelu)},
      {"Selu",
       [](Importer& in) {
         return Elu(in[0], in.Float("alpha", 1.67326324F)) * in.Float("gamma", 1.05070099F);
       }},
      {"Sigmoid", Unary(Fn::kSigmoid)},
      {"Softplus", [](Importer& in) { return Softplus(in[0]); }},
      {"Softsign", [](Importer& in) { return in[0] / (1 + Call(Fn::kAbs, in[0])); }},
      {"Swish",
       [](Importer& in) { return in[0] * Call(Fn::kSigmoid, in[0] * in.Float("alpha", 1)); }},
      {"Tanh", Unary(Fn::kTanh)},
      {"ThresholdedRelu",
       [](Importer& in) { return Where(in.Float("alpha", 1) < in[0], in[0], 0); }},
  };
  rules.merge(Arithmetic());
  return rules;
}

}  // namespace ddp::engine
