#include "worker/cpu/kernels/conv.h"
#include "worker/cpu/kernels/elementwise.h"
#include "worker/cpu/kernels/layout.h"
#include "worker/cpu/lower.h"
#include "worker/cpu/onednn.h"

namespace ddp::cpu {
namespace {

// oneDNN puts channels in the vector lanes, which wastes most of them when there are few.
bool SuitsLanes(const Window& window) {
  constexpr int64_t kEnoughChannels = 16;
  constexpr int64_t kMostWeights = 16384;  // Their partial sums should stay in the cache.
  return window.groups == 1 && window.weights() <= kMostWeights &&
         std::min(window.in_channels, window.out_channels) < kEnoughChannels;
}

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

// `input`, `weight`, `bias` and `output` name the forward pass's tensors, or their gradients.
void CallOneDnn(ProgramBuilder& builder, const Node& node, int input, int weight, int bias,
                int output) {
  const OneDnnConv conv(node.op, node.window, builder.samples(), bias != kNoBuffer);
  builder.Once([conv](const Context&, float* x, float* w, float* b, float* y,
                      float* scratch) { conv.Run(x, w, b, y, scratch); },
               input, weight, bias, output, builder.SharedScratch(conv.scratch_floats()));
}

}  // namespace

void LowerConv(ProgramBuilder& builder, const Node& node) {
  const int weight = builder.In(node.inputs[1]);
  const int bias = builder.In(node.inputs[2]);
  if (!SuitsLanes(node.window)) {
    const int output = builder.Out(node.outputs[0]);
    CallOneDnn(builder, node, builder.In(node.inputs[0]), weight, bias, output);
    if (!node.relu) return;
    // Not oneDNN's own ReLU, which would hide a NaN.
    builder.Once([count = builder.value(node.outputs[0]).size * builder.samples()](
                     const Context&, float* y) { Relu(y, count, y); },
                 output);
    return;
  }
  const LaneConv conv(node.window);
  const int input = PaddedInput(builder, node, conv);
  builder.ForEachGroup(
      [conv, relu = node.relu](const Context&, const float* x, const float* w, const float* b,
                               float* y) { ConvForward(conv, x, w, b, relu, y); },
      input, weight, bias, builder.Out(node.outputs[0], Layout::kLanes));
}

void LowerConvInputGradient(ProgramBuilder& builder, const Node& node) {
  const int weight = builder.In(node.inputs[1]);
  if (!SuitsLanes(node.window)) {
    const int gradient = builder.In(node.inputs[0]);
    return CallOneDnn(builder, node, builder.Out(node.outputs[0]), weight, kNoBuffer, gradient);
  }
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
  const int weight_gradient = builder.Out(node.outputs[0]);
  const int bias_gradient = builder.Out(node.outputs[1]);
  if (!SuitsLanes(node.window)) {
    const int input = builder.In(node.inputs[0]);
    return CallOneDnn(builder, node, input, weight_gradient, bias_gradient,
                      builder.In(node.inputs[1]));
  }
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
