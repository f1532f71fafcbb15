// The nodes that hand-written kernels compute.

#include <bit>

#include "worker/engine/backend/cuda/lower/node_lowering.h"
#include "worker/engine/graph/tensor.h"

namespace ddp::engine::cuda {
namespace {

PoolAxis AxisOf(const Axis& axis) {
  return {Small(axis.in),     Small(axis.out),      Small(axis.kernel),
          Small(axis.stride), Small(axis.dilation), Small(axis.pad_before)};
}

int32_t LanesOf(const Window& window) {
  return window.channels_last && window.in_channels % 8 == 0 ? 8 : 1;
}

int64_t PlacesOf(const Window& window) { return window.rows.reach() * window.columns.reach(); }

PoolWindows WindowsOf(const Window& window, void* choice) {
  constexpr int64_t kWholeInBfloat16 = 256;
  return {{choice, PlacesOf(window) <= kWholeInBfloat16},
          AxisOf(window.rows),
          AxisOf(window.columns),
          window.channels_last ? Small(window.in_channels) : 1,
          LanesOf(window)};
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
  Kernel(in_, out_, [field = node_.field, x = out_[0], count = Count(out_[0])](const Frame& f) {
    SampleSource source = f.surroundings.fields[field];
    source.rows += f.command.first_sample;
    return LoadSamples{source, f.array(x), count};
  });
  return absl::OkStatus();
}

void NodeLowering::SumInto(ValueId out, ValueId in, const Slab& slab) {
  constexpr int64_t kLongestInOnePass = 512;
  if (slab.outer == 1 && slab.inner >= 64) return SumColumns(out, All(in), slab.inner);
  const int32_t slices = slab.length > kLongestInOnePass ? SlicesFor(slab.length) : 1;
  const ValueId partial = slices == 1 ? out : Scratch(slab.outer * slices * slab.inner);
  Kernel({in}, {partial}, [=](const Frame& f) {
    return SumSlices{f.array(in),        f.array(partial),  Small(slab.outer),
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
  Kernel(in_, out_, [=, node = node_, count = Count(out_[0])](const Frame& f) {
    return ResampleAxis{f.array(node.inputs[0]),
                        f.at(start_table),
                        f.at(tap_table),
                        f.array(node.outputs[0]),
                        count,
                        Small(node.slab.length),
                        Small(std::ssize(*node.taps)),
                        Small(node.slab.inner)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Gather() {
  Kernel(in_, out_, [node = node_, count = Count(out_[0])](const Frame& f) {
    return GatherPicks{PicksOf(node, f), f.array(node.inputs[0]), f.array(node.outputs[0]), count};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Scatter() {
  const int64_t threads = node_.slab.outer * node_.slab.inner * kScatterShares;
  if (threads != Small(threads))
    return absl::OutOfRangeError("its table has too many columns. Use a smaller micro_batch.");
  Fill(out_[0], NeutralOf(node_.combine));
  Kernel({in_[0], in_[1], out_[0]}, out_, [node = node_, threads](const Frame& f) {
    return ScatterPicks{PicksOf(node, f), f.array(node.inputs[0]), f.at(node.outputs[0]),
                        Small(threads), static_cast<int32_t>(node.combine)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Integers() {
  Kernel(in_, out_, [node = node_, floats = Count(out_[0])](const Frame& f) {
    return MapIntegers{f.at(node.inputs[0]), f.at(node.inputs[1]), f.at(node.outputs[0]),
                       node.integers, floats / node.integers.y_parts};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::TopK() {
  Kernel(in_, out_, [node = node_, found = Count(out_[0])](const Frame& f) {
    const auto [rows, length, parts] = node.slab;
    return RankElements{
        f.array(node.inputs[0]), f.at(node.outputs[0]), rows * length, Small(length), Small(parts),
        Small(found / rows),     node.largest};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::Pool() {
  if (PlacesOf(node_.window) > kLargestIndex)
    return absl::OutOfRangeError("its window is too large. Pool in two steps.");
  Kernel(in_, out_, [node = node_, count = Count(out_[0])](const Frame& f) {
    return MaxPool{WindowsOf(node.window, f.at(node.outputs[1])), f.array(node.inputs[0]),
                   f.array(node.outputs[0]), count / LanesOf(node.window), node.relu};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::PoolGradient() {
  Kernel(in_, out_, [node = node_, count = Count(out_[0])](const Frame& f) {
    return MaxPoolGradient{WindowsOf(node.window, f.at(node.inputs[1])), f.array(node.inputs[0]),
                           f.array(node.outputs[0]), count / LanesOf(node.window)};
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::CrossEntropy() {
  const int64_t classes = node_.slab.length;
  const ValueId logits = Padded(in_[0], classes, IsNarrow(in_[0]));
  const ValueId gradient = PaddedRoom(out_[1], classes);
  if (gradient != kNoValue && graph_.MayOverwrite(in_[0], out_[1]))
    program_.Overwrite(logits, gradient);
  const ValueId by_row = Scratch(node_.slab.outer * kStatsSize);
  Kernel({logits, in_[1], in_[2]}, {by_row, gradient}, [=, node = node_](const Frame& f) {
    return CrossEntropyRows{
        f.array(logits),   f.at(node.inputs[1]),      f.at(node.inputs[2]),  f.at(by_row),
        f.array(gradient), Small(node.slab.outer),    Small(Pitch(classes)), Small(classes),
        node.loss.top_k,   node.loss.label_smoothing, node.loss.ignore_index};
  });
  Unpad(out_[1], gradient, classes);
  SumInto(out_[0], by_row, {1, node_.slab.outer, kStatsSize});
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
