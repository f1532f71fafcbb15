// Import rules for softmax and the normalization layers.

#include "worker/engine/onnx/importer.h"

namespace ddp::engine {
namespace {

NormOptions OptionsOf(const Importer& in) { return {.epsilon = in.Float("epsilon", 1e-5F)}; }

Shape AxesFrom(int64_t first, int64_t rank) {
  const Shape all = Sequence(rank);
  return {all.begin() + first, all.end()};
}

// For the optional outputs, which leave no node behind unless they are used.
std::pair<Tensor, Tensor> MeanAndVariance(const Tensor& x, const Shape& axes) {
  const Tensor mean = Mean(x, axes);
  const Tensor distance = x - mean;
  return {mean, Mean(distance * distance, axes)};
}

ImportRule SoftmaxRule(bool logarithm) {
  return [logarithm](Importer& in) {
    const Tensor& x = in[0];
    if (in.opset() >= 13) return Softmax(in.graph(), x, in.AxisOr(-1), logarithm);
    const auto cut = x.shape().begin() + in.AxisOr(1);
    const Tensor rows =
        Reshape(x, {Volume({x.shape().begin(), cut}), Volume({cut, x.shape().end()})});
    return Reshape(Softmax(in.graph(), rows, 1, logarithm), x.shape());
  };
}

Tensors LayerNormalization(Importer& in) {
  const int64_t axis = in.AxisOr(-1);
  const NormOptions options = OptionsOf(in);
  const Tensor y = LayerNorm(in.graph(), in[0], axis, in.Optional(1), in.Optional(2), options);
  if (!in.WantsOutput(1) && !in.WantsOutput(2)) return {y};
  const auto [mean, variance] = MeanAndVariance(in[0], AxesFrom(axis, y.rank()));
  return {y, mean, 1 / Apply(Fn::kSqrt, {variance + options.epsilon})};
}

Tensor RmsNormalization(Importer& in) {
  return LayerNorm(in.graph(), in[0], in.AxisOr(-1), in[1], {}, {OptionsOf(in).epsilon, false});
}

Tensor Affine(const Tensor& x, const Tensor& scale, const Tensor& bias) {
  return x * PerChannel(scale, x.rank()) + PerChannel(bias, x.rank());
}

Tensor InGroups(const Importer& in, int64_t groups) {
  const Tensor& x = in[0];
  Require(x.rank() >= 2 && x.size() > 0 && groups > 0 && x.shape()[1] % groups == 0,
          "it cannot form ", groups, " groups of channels from the shape ", FormatShape(x.shape()),
          ".");
  const Tensor rows = Reshape(x, {x.shape()[0], groups, x.size() / x.shape()[0] / groups});
  const Tensor y = LayerNorm(in.graph(), rows, 2, {}, {}, OptionsOf(in));
  // Before opset 21, GroupNormalization had a scale for each group.
  return in[1].size() == groups ? Reshape(Affine(y, in[1], in[2]), x.shape())
                                : Affine(Reshape(y, x.shape()), in[1], in[2]);
}

// PyTorch's newer exporter never sets training_mode, so the model says which layers train.
Tensors BatchNormalization(Importer& in) {
  const Tensor& x = in[0];
  Require(x.rank() >= 2 && in[4].size() == x.shape()[1], "it has ", in[4].size(),
          " channels, but its input has the shape ", FormatShape(x.shape()), ".");
  NormOptions options = OptionsOf(in);
  const double keep = in.Float("momentum", 0.9F);
  options.momentum = static_cast<float>(1 - keep);
  if (!in.Tracks(3) && in.Int("training_mode", 0) == 0) {
    const Tensor scale = in[1] / Apply(Fn::kSqrt, {in[4] + options.epsilon});
    return {Affine(x, scale, in[2] - in[3] * scale)};
  }
  const Tensor y = BatchNorm(in.graph(), x, {in[1], in[2], in[3], in[4]}, options);
  if (!in.WantsOutput(1) && !in.WantsOutput(2)) return {y};
  Shape axes = Sequence(x.rank());
  std::erase(axes, 1);
  const auto [mean, variance] = MeanAndVariance(x, axes);
  return {y, in[3] * keep + Reshape(mean, in[3].shape()) * (1 - keep),
          in[4] * keep + Reshape(variance, in[4].shape()) * (1 - keep)};
}

}  // namespace

ImportRules NormalizationRules() {
  return {
      {"BatchNormalization", BatchNormalization},
      {"GroupNormalization", [](Importer& in) { return InGroups(in, in.Int("num_groups", 0)); }},
      {"InstanceNormalization", [](Importer& in) { return InGroups(in, in[1].size()); }},
      {"LayerNormalization", LayerNormalization},
      {"LogSoftmax", SoftmaxRule(true)},
      {"RMSNormalization", RmsNormalization},
      {"Softmax", SoftmaxRule(false)}};
}

}  // namespace ddp::engine
