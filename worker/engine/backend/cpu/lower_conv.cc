#include "worker/engine/backend/cpu/kernels/conv.h"
#include "worker/engine/backend/cpu/kernels/depthwise.h"
#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/linear.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
#include "worker/engine/backend/cpu/kernels/winograd.h"
#include "worker/engine/backend/cpu/lower.h"

namespace ddp::engine::cpu {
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

// The window for as few samples as keep a turn's tensors in cache, and still repay packing the
// weights.
Window ForOneTurn(const ProgramBuilder& builder, Window window) {
  constexpr int64_t kCachedFloats = 32 * int64_t{1024};
  constexpr int64_t kRowsToRepay = 768;
  if (window.batch != builder.samples()) return window;
  const int64_t floats =
      std::max(window.in_channels * window.in_area(), window.out_channels * window.out_area());
  int64_t width = std::max(kCachedFloats / floats,
                           IsDepthwise(window) ? 1 : DivideUp(kRowsToRepay, window.out_area()));
  while (width < window.batch && window.batch % width != 0) ++width;
  window.batch = std::min(width, window.batch);
  return window;
}

int64_t WidthFor(const ProgramBuilder& builder, const Node& node, const Window& turn) {
  return turn.batch == node.window.batch ? builder.samples() : turn.batch;
}

void LowerWinogradGemm(ProgramBuilder& builder, const Node& node) {
  const bool forward = node.op == Op::kConv;
  const Window turn = ForOneTurn(builder, node.window);
  const Window window = forward ? turn : Reversed(turn);
  const int64_t width = WidthFor(builder, node, window);
  const int weight = builder.In(node.inputs[1]);
  const int bias = forward ? builder.In(node.inputs[2]) : kNoBuffer;
  const int input = builder.SlicesIn(node.inputs[0], width);
  builder.InTurnsOf(
      width,
      [=, relu = node.relu](const Context& context, const float* x, const float* w, const float* b,
                            float* points, float* scratch, float* y) {
        if (context.first_turn) WeightsToPoints(window, !forward, w, points);
        MultiplyWinograd(window, x, points, {b, relu}, scratch, y);
      },
      input, weight, bias, builder.SharedScratch(WinogradWeightFloats(window)),
      builder.CallScratch(WinogradScratchFloats(window)),
      builder.SlicesOut(node.outputs[0], width));
}

// The forward pass or the input's gradient, with the channels last.
void LowerWideGemm(ProgramBuilder& builder, const Node& node) {
  if (SuitsWinograd(node.window)) return LowerWinogradGemm(builder, node);
  const Window window = ForOneTurn(builder, node.window);
  const int64_t width = WidthFor(builder, node, window);
  const bool forward = node.op == Op::kConv;
  const int64_t ins = window.in_channels / window.groups;
  const int64_t outs = window.out_channels / window.groups;
  const int64_t filter = window.taps() * ins;
  const Factor factor = forward ? Factor{outs, 1, filter} : Factor{ins, filter, 1, outs, ins};
  const int weight = builder.In(node.inputs[1]);
  const int bias = forward ? builder.In(node.inputs[2]) : kNoBuffer;
  const int input = builder.SlicesIn(node.inputs[0], width);
  builder.InTurnsOf(
      width,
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
      input, weight, bias,
      builder.CallScratch(IsDepthwise(window) ? window.weights() : kGemmScratchFloats),
      builder.SlicesOut(node.outputs[0], width));
}

void LowerWideBiasGradient(ProgramBuilder& builder, const Node& node, const Window& turn,
                           int gradient) {
  builder.InTurnsOf(
      WidthFor(builder, node, turn),
      [turn](const Context& context, const float* dy, float* scratch, float* db) {
        SumSlab({1, turn.batch * turn.out_area(), turn.out_channels}, dy,
                context.first_turn ? db : scratch);
        if (!context.first_turn) Add(db, scratch, turn.out_channels, db);
      },
      gradient, builder.CallScratch(turn.out_channels), builder.Out(node.outputs[1]));
}

void LowerWideWeightGradient(ProgramBuilder& builder, const Node& node) {
  const Window window = ForOneTurn(builder, node.window);
  const int64_t width = WidthFor(builder, node, window);
  const int input = builder.SlicesIn(node.inputs[0], width);
  const int gradient = builder.SlicesIn(node.inputs[1], width);
  if (node.outputs[1] != kNoValue) LowerWideBiasGradient(builder, node, window, gradient);
  if (SuitsWinograd(node.window)) {
    return builder.InTurnsOf(
        width,
        [window](const Context& context, const float* x, const float* dy, float* points,
                 float* scratch, float* dw) {
          CorrelateWinograd(window, x, dy, !context.first_turn, scratch, points);
          if (context.last_turn) PointsToGradient(window, points, dw);
        },
        input, gradient, builder.SharedScratch(WinogradWeightFloats(window)),
        builder.CallScratch(WinogradScratchFloats(window)), builder.Out(node.outputs[0]));
  }
  builder.InTurnsOf(
      width,
      [window, patches = Patches::OfInput(window)](const Context& context, const float* x,
                                                   const float* dy, float* scratch, float* dw) {
        const bool adds = !context.first_turn;
        if (IsDepthwise(window))
          return CorrelateDepthwise(patches, x, dy, window.groups, adds, scratch, dw);
        const int64_t outs = window.out_channels / window.groups;
        for (int64_t group = 0; group < window.groups; ++group) {
          CorrelatePatches(patches, x + group * (window.in_channels / window.groups),
                           dy + group * outs, outs, adds, scratch,
                           dw + group * outs * patches.columns);
        }
      },
      input, gradient,
      builder.CallScratch(IsDepthwise(window) ? window.weights() : kGemmScratchFloats),
      builder.Out(node.outputs[0]));
}

}  // namespace

void LowerConv(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideGemm(builder, node);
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
  if (node.window.channels_last) return LowerWideGemm(builder, node);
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
  // The groups take turns at as many sets of partial sums as make up the widest vector.
  const int64_t sets = std::min(kWidestLanes / lanes, builder.groups());
  const int64_t pitch = (weights + conv.out_channels) * lanes;
  builder.ForEachGroup(
      [=](const Context& context, const float* x, const float* dy, float* partial, float* dw,
          float* db) {
        const int64_t group = context.first_sample / lanes;
        ConvWeightGradient(conv, x, dy, group < sets, partial + group % sets * pitch);
        if (!context.last_turn) return;
        SumSamples(sets, pitch, partial, weights, dw);
        if (db != nullptr)
          SumSamples(sets, pitch, partial + weights * lanes, conv.out_channels, db);
      },
      input, gradient, builder.SharedScratch(sets * pitch), weight_gradient, bias_gradient);
}

}  // namespace ddp::engine::cpu
