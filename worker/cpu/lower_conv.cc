#include "worker/cpu/kernels/conv.h"
#include "worker/cpu/kernels/depthwise.h"
#include "worker/cpu/kernels/layout.h"
#include "worker/cpu/kernels/moves.h"
#include "worker/cpu/lower.h"

namespace ddp::cpu {
namespace {

bool HasPadding(const Window& window) {
  return window.rows.padded() > window.rows.in || window.columns.padded() > window.columns.in;
}

int PaddedInput(ProgramBuilder& builder, const Node& node, const LaneConv& conv) {
  const int input = builder.In(node.inputs[0], Layout::kLanes);
  if (!HasPadding(node.window)) return input;
  const int padded = builder.GroupScratch(conv.padded_floats);
  builder.ForEachGroup(
      [window = node.window](const Context&, const float* x, float* out) { Pad(window, x, out); },
      input, padded);
  return padded;
}

bool IsDepthwise(const Window& window) {
  return window.groups > 1 && window.groups == window.in_channels &&
         window.groups == window.out_channels;
}

int Scratch(ProgramBuilder& builder, const Window& window) {
  return builder.SharedScratch(IsDepthwise(window) ? window.weights() : kProductScratchFloats);
}

// The forward pass or the input's gradient, with the channels last.
void LowerWideProduct(ProgramBuilder& builder, const Node& node) {
  const Window& window = node.window;
  const bool forward = node.op == Op::kConv;
  const int64_t ins = window.in_channels / window.groups;
  const int64_t outs = window.out_channels / window.groups;
  const int64_t filter = window.taps() * ins;
  const Factor factor = forward ? Factor{outs, 1, filter} : Factor{ins, filter, 1, outs, ins};
  const int input = builder.In(node.inputs[0]);
  const int weight = builder.In(node.inputs[1]);
  const int bias = forward ? builder.In(node.inputs[2]) : kNoBuffer;
  builder.Once(
      [=, patches = forward ? Patches::OfInput(window) : Patches::OfOutput(window),
       relu = node.relu](const Context&, const float* x, const float* w, const float* b,
                         float* scratch, float* y) {
        if (IsDepthwise(window))
          return MultiplyDepthwise(patches, x, window.groups, w, {b, relu}, scratch, y);
        for (int64_t group = 0; group < window.groups; ++group) {
          MultiplyPatches(patches, x + group * (forward ? ins : outs), factor,
                          w + group * outs * filter, {b == nullptr ? b : b + group * outs, relu},
                          scratch, y + group * factor.columns);
        }
      },
      input, weight, bias, Scratch(builder, window), builder.Out(node.outputs[0]));
}

void LowerWideWeightGradient(ProgramBuilder& builder, const Node& node) {
  builder.OnNode(node,
                 [window = node.window, patches = Patches::OfInput(node.window)](
                     const Context&, float* const* buffers) {
                   const auto [x, dy, dw, db, scratch] =
                       std::tuple(buffers[0], buffers[1], buffers[2], buffers[3], buffers[4]);
                   if (db != nullptr)
                     SumSlab({1, window.batch * window.out_area(), window.out_channels}, dy, db);
                   if (IsDepthwise(window))
                     return CorrelateDepthwise(patches, x, dy, window.groups, scratch, dw);
                   const int64_t outs = window.out_channels / window.groups;
                   for (int64_t group = 0; group < window.groups; ++group) {
                     CorrelatePatches(patches, x + group * (window.in_channels / window.groups),
                                      dy + group * outs, outs, scratch,
                                      dw + group * outs * patches.columns);
                   }
                 },
                 {Scratch(builder, node.window)});
}

}  // namespace

void LowerConv(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideProduct(builder, node);
  const int weight = builder.In(node.inputs[1]);
  const int bias = builder.In(node.inputs[2]);
  const LaneConv conv(node.window);
  const int input = PaddedInput(builder, node, conv);
  builder.ForEachGroup(
      [conv, relu = node.relu](const Context&, const float* x, const float* w, const float* b,
                               float* y) { ConvForward(conv, x, w, b, relu, y); },
      input, weight, bias, builder.Out(node.outputs[0], Layout::kLanes));
}

void LowerConvInputGradient(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideProduct(builder, node);
  const int weight = builder.In(node.inputs[1]);
  const LaneConv conv(node.window);
  const int gradient = builder.In(node.inputs[0], Layout::kLanes);
  const int result = builder.Out(node.outputs[0], Layout::kLanes);
  const int padded = HasPadding(node.window) ? builder.GroupScratch(conv.padded_floats) : result;
  builder.ForEachGroup(
      [conv](const Context&, const float* dy, const float* w, float* scratch, float* dx) {
        ConvInputGradient(conv, dy, w, scratch, dx);
      },
      gradient, weight,
      builder.GroupScratch(conv.out_channels * kConvScratchVectors * builder.lanes()), padded);
  if (padded == result) return;
  builder.ForEachGroup([window = node.window](const Context&, const float* from,
                                              float* dx) { Crop(window, from, dx); },
                       padded, result);
}

void LowerConvWeightGradient(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideWeightGradient(builder, node);
  const int weight_gradient = builder.Out(node.outputs[0]);
  const int bias_gradient = builder.Out(node.outputs[1]);
  const LaneConv conv(node.window);
  const int gradient = builder.In(node.inputs[1], Layout::kLanes);
  const int input = PaddedInput(builder, node, conv);
  const int64_t weights = node.window.weights();
  const int64_t lanes = builder.lanes();
  builder.ForEachGroup(
      [conv, weights, lanes](const Context& context, const float* x, const float* dy,
                             float* partial, float* dw, float* db) {
        ConvWeightGradient(conv, x, dy, context.first_group, partial);
        if (!context.last_group) return;
        SumLanes(partial, weights, dw);
        if (db != nullptr) SumLanes(partial + weights * lanes, conv.out_channels, db);
      },
      input, gradient, builder.SharedScratch((weights + conv.out_channels) * lanes),
      weight_gradient, bias_gradient);
}

}  // namespace ddp::cpu
