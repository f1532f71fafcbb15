// The nodes that our own kernels compute.

#include <bit>

#include "worker/cuda/node_lowering.h"

namespace ddp::cuda {
namespace {

View ViewOf(const Strided& strided) {
  View view = {.rank = Small(strided.rank()), .offset = Small(strided.offset)};
  std::transform(strided.shape.begin(), strided.shape.end(), view.shape, Small);
  std::transform(strided.strides.begin(), strided.strides.end(), view.strides, Small);
  return view;
}

PoolAxis AxisOf(const Axis& axis) {
  return {Small(axis.in),     Small(axis.out),      Small(axis.kernel),
          Small(axis.stride), Small(axis.dilation), Small(axis.pad_before)};
}

int32_t InnerOf(const Window& window) {
  return window.channels_last ? Small(window.in_channels) : 1;
}

Picks PicksOf(const Node& node, const Frame& f) {
  const Strided& view = node.views[0];
  return {f.at(node.inputs[1]) + view.offset,
          {Small(view.strides[0]), Small(view.strides[1]), Small(view.strides[2])},
          Small(view.shape[1]),
          Small(node.slab.length),
          Small(node.slab.inner)};
}

// Enough for a long sum to fill a GPU.
int32_t SlicesFor(int64_t rows) { return Small(std::min<int64_t>(DivideUp(rows, 256), 512)); }

}  // namespace

absl::Status NodeLowering::Load() {
  Kernel([field = node_.field, x = out_[0], count = Count(out_[0])](const Frame& f) {
    SampleSource source = f.surroundings.fields[field];
    source.rows += f.command.first_sample;
    return LoadSamples{source, f.at(x), count};
  });
  return absl::OkStatus();
}

void NodeLowering::MapInto(const std::vector<ValueId>& outputs, const Formula& formula) {
  MapElements plan = {.count = Count(outputs[0])};
  const std::vector<int> registers = formula.Registers();
  const auto in_register = [&](int step) { return static_cast<uint8_t>(registers[step]); };
  std::vector<ValueId> inputs;
  for (const Formula::Step& step : formula.steps) {
    const uint32_t word = step.fn == Fn::kConstant   ? std::bit_cast<uint32_t>(step.constant)
                          : OperandsOf(step.fn) == 0 ? step.tag
                                                     : in_register(step.operands[2]);
    plan.code[plan.length] = {step.fn, in_register(plan.length), in_register(step.operands[0]),
                              in_register(step.operands[1]), word};
    ++plan.length;
    if (step.fn != Fn::kInput) continue;
    inputs = in_;
    plan.views[step.tag] = ViewOf(Coalesced({node_.views[step.tag]})[0]);
  }
  std::transform(formula.results.begin(), formula.results.end(), plan.results, in_register);
  Kernel([=](const Frame& f) {
    MapElements arguments = plan;
    for (size_t i = 0; i < inputs.size(); ++i) arguments.inputs[i] = f.at(inputs[i]);
    for (size_t i = 0; i < outputs.size(); ++i) arguments.outputs[i] = f.at(outputs[i]);
    arguments.step = f.surroundings.step;
    arguments.piece = f.command.piece;
    return arguments;
  });
}

absl::Status NodeLowering::Map() {
  MapInto(out_, node_.formula);
  return absl::OkStatus();
}

void NodeLowering::Clear(ValueId id) {
  Formula zero;
  zero.results = {zero.Constant(0)};
  MapInto({id}, zero);
}

void NodeLowering::Place(ValueId from, const Strided& source, ValueId to, const Strided& target,
                         bool adds) {
  Kernel([=, views = Coalesced({source, target})](const Frame& f) {
    return PlacePart{
        f.at(from), f.at(to), ViewOf(views[0]), ViewOf(views[1]), Small(views[0].size()), adds};
  });
}

absl::Status NodeLowering::Assemble() {
  if (node_.overlapping) Clear(out_[0]);
  for (size_t i = 0; i < in_.size(); ++i)
    Place(in_[i], node_.views[i], out_[0], node_.targets[i], node_.overlapping);
  return absl::OkStatus();
}

void NodeLowering::SumInto(ValueId out, ValueId in, const Slab& slab) {
  constexpr int64_t kLongestInOnePass = 512;
  if (out == kNoValue) return;
  const int32_t slices = slab.length > kLongestInOnePass ? SlicesFor(slab.length) : 1;
  const ValueId partial = slices == 1 ? out : Scratch(slab.outer * slices * slab.inner);
  Kernel([=](const Frame& f) {
    return SumSlices{f.at(in),           f.at(partial),     Small(slab.outer),
                     Small(slab.length), Small(slab.inner), slices};
  });
  if (slices > 1) SumInto(out, partial, {slab.outer, slices, slab.inner});
}

absl::Status NodeLowering::Sum() {
  SumInto(out_[0], in_[0], node_.slab);
  return absl::OkStatus();
}

// Its tables keep their integers as bits among the floats.
absl::Status NodeLowering::Resample() {
  std::vector<float> starts = {0};
  std::vector<float> taps;
  for (const std::vector<Tap>& window : *node_.taps) {
    for (const Tap& tap : window)
      taps.insert(taps.end(), {std::bit_cast<float>(tap.source), tap.weight});
    starts.push_back(std::bit_cast<float>(Small(std::ssize(taps) / 2)));
  }
  const ValueId start_table = program_.AddConstants(starts);
  const ValueId tap_table = taps.empty() ? kNoValue : program_.AddConstants(taps);
  Kernel([=, node = node_, count = Count(out_[0])](const Frame& f) {
    return ResampleAxis{f.at(node.inputs[0]),
                        f.at(start_table),
                        f.at(tap_table),
                        f.at(node.outputs[0]),
                        count,
                        Small(node.slab.length),
                        Small(std::ssize(*node.taps)),
                        Small(node.slab.inner)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Gather() {
  Kernel([node = node_, count = Count(out_[0])](const Frame& f) {
    return GatherPicks{PicksOf(node, f), f.at(node.inputs[0]), f.at(node.outputs[0]), count};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Scatter() {
  const int64_t threads = node_.slab.outer * node_.slab.inner * kScatterShares;
  if (threads != Small(threads))
    return absl::OutOfRangeError("its table has too many columns. Use a smaller micro_batch.");
  Clear(out_[0]);
  Kernel([node = node_, threads](const Frame& f) {
    return ScatterPicks{PicksOf(node, f), f.at(node.inputs[0]), f.at(node.outputs[0]), threads};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Pool() {
  Kernel([node = node_, count = Count(out_[0])](const Frame& f) {
    return MaxPool{f.at(node.inputs[0]),           f.at(node.outputs[0]),
                   f.at<int32_t>(node.outputs[1]), AxisOf(node.window.rows),
                   AxisOf(node.window.columns),    count,
                   InnerOf(node.window),           node.relu};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::PoolGradient() {
  Kernel([node = node_, count = Count(out_[0])](const Frame& f) {
    return MaxPoolGradient{f.at(node.inputs[0]),        f.at<int32_t>(node.inputs[1]),
                           f.at(node.outputs[0]),       AxisOf(node.window.rows),
                           AxisOf(node.window.columns), count,
                           InnerOf(node.window)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Softmax() {
  Kernel([node = node_](const Frame& f) {
    return SoftmaxRows{
        f.at(node.inputs.back()), node.op == Op::kSoftmax ? nullptr : f.at(node.inputs[0]),
        f.at(node.outputs[0]),    node.slab.outer,
        Small(node.slab.length),  node.logarithm};
  });
  return absl::OkStatus();
}

NodeLowering::MakeNorm NodeLowering::NormOf(ValueId x, ValueId dy, ValueId scale, ValueId bias,
                                            ValueId moments, ValueId out) const {
  return [=, node = node_](const Frame& f) {
    return Norm{f.at(x),
                f.at(dy),
                f.at(scale),
                f.at(bias),
                f.at(moments),
                f.at(out),
                Small(node.slab.outer),
                Small(node.slab.length),
                node.op < Op::kBatchNorm,
                node.norm.centered,
                node.relu,
                node.norm.epsilon,
                node.ceiling,
                SlicesFor(node.slab.outer)};
  };
}

ValueId NodeLowering::SumColumns(const MakeNorm& norm, ValueId first, ValueId second) {
  const int64_t columns = node_.slab.length;
  const int64_t slices = SlicesFor(node_.slab.outer);
  const ValueId partial = Scratch(slices * 2 * columns);
  const ValueId sums = slices == 1 ? partial : Scratch(2 * columns);
  Kernel([=](const Frame& f) { return SumNormColumns{norm(f), f.at(partial)}; });
  if (slices > 1) SumInto(sums, partial, {1, slices, 2 * columns});
  const Strided row = Strided::Contiguous({columns});
  if (first != kNoValue) Place(sums, row, first, row, false);
  if (second != kNoValue) Place(sums, {row.shape, row.strides, columns}, second, row, false);
  return sums;
}

absl::Status NodeLowering::LayerNorm() {
  Kernel([norm = NormOf(in_[0], kNoValue, in_[1], in_[2], out_[1], out_[0])](const Frame& f) {
    return LayerNormRows{norm(f)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::LayerNormGradient() {
  const MakeNorm norm = NormOf(in_[1], in_[0], in_[3], kNoValue, in_[2], out_[0]);
  Kernel([=](const Frame& f) { return LayerNormRows{norm(f)}; });
  if (out_[1] != kNoValue || out_[2] != kNoValue) SumColumns(norm, out_[2], out_[1]);
  return absl::OkStatus();
}

absl::Status NodeLowering::BatchNorm() {
  const MakeNorm norm = NormOf(in_[0], kNoValue, in_[1], in_[2], out_[1], out_[0]);
  const ValueId sums = SumColumns(norm, kNoValue, kNoValue);
  Kernel([=, node = node_, samples = static_cast<float>(graph_.samples)](const Frame& f) {
    return BatchNormMoments{norm(f),
                            f.at(sums),
                            f.at(node.inputs[3]),
                            f.at(node.inputs[4]),
                            f.at(node.outputs[2]),
                            f.at(node.outputs[3]),
                            Small(node.slab.length),
                            node.norm.momentum * samples};
  });
  Kernel([=, count = Count(in_[0])](const Frame& f) {
    return BatchNormElements{norm(f), nullptr, count};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::BatchNormGradient() {
  const MakeNorm norm = NormOf(in_[1], in_[0], in_[3], in_[4], in_[2], out_[0]);
  const ValueId sums = SumColumns(norm, out_[2], out_[1]);
  if (out_[0] != kNoValue)
    Kernel([=, count = Count(in_[0])](const Frame& f) {
      return BatchNormElements{norm(f), f.at(sums), count};
    });
  return absl::OkStatus();
}

absl::Status NodeLowering::CrossEntropy() {
  const ValueId by_row = Scratch(node_.slab.outer * kTotalsSize);
  Kernel([by_row, node = node_](const Frame& f) {
    return CrossEntropyRows{
        f.at(node.inputs[0]),      f.at(node.inputs[1]),  f.at(node.inputs[2]),    f.at(by_row),
        f.at(node.outputs[1]),     node.slab.outer,       Small(node.slab.length), node.loss.top_k,
        node.loss.label_smoothing, node.loss.ignore_index};
  });
  SumInto(out_[0], by_row, {1, node_.slab.outer, kTotalsSize});
  return absl::OkStatus();
}

}  // namespace ddp::cuda
