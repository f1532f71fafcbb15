#include "worker/engine/backend/cpu/kernels/conv.h"
#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/linear.h"
#include "worker/engine/backend/cpu/kernels/row_winograd.h"
#include "worker/engine/backend/cpu/kernels/vector_unit.h"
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

}  // namespace

void LowerConv(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideConv(builder, node);
  const int weight = builder.In(node.inputs[1]);
  const int bias = builder.In(node.inputs[2]);
  const LaneConv conv(node.window);
  const int input = PaddedInput(builder, node, conv);
  if (SuitsRowWinograd(node.window)) {
    const RowWinograd rows(node.window);
    return builder.ForEachGroup(
        [rows, relu = node.relu](const Context& context, const float* x, const float* w,
                                 const float* b, float* points, float* scratch, float* y) {
          if (context.first_turn) TransformWeights(rows, w, points);
          ConvForward(rows, x, points, b, relu, scratch, y);
        },
        input, weight, bias, builder.SharedScratch(rows.weight_points()),
        builder.CallScratch(rows.scratch_floats()), builder.Out(node.outputs[0], Layout::kLanes));
  }
  builder.ForEachGroup(
      [conv, relu = node.relu](const Context&, const float* x, const float* w, const float* b,
                               float* y) { ConvForward(conv, x, w, b, relu, y); },
      input, weight, bias, builder.Out(node.outputs[0], Layout::kLanes));
}

void LowerConvInputGradient(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideConv(builder, node);
  const int weight = builder.In(node.inputs[1]);
  const LaneConv conv(node.window);
  const int gradient = builder.In(node.inputs[0], Layout::kLanes);
  const int result = builder.Out(node.outputs[0], Layout::kLanes);
  const int padded = HasPadding(node.window) ? builder.GroupScratch(conv.padded_floats) : result;
  if (SuitsRowWinograd(node.window)) {
    const RowWinograd rows(node.window);
    builder.ForEachGroup(
        [rows](const Context& context, const float* dy, const float* w, float* points,
               float* scratch, float* dx) {
          if (context.first_turn) TransformWeights(rows, w, points);
          ConvInputGradient(rows, dy, points, scratch, dx);
        },
        gradient, weight, builder.SharedScratch(rows.weight_points()),
        builder.CallScratch(rows.scratch_floats()), padded);
  } else {
    builder.ForEachGroup(
        [conv](const Context&, const float* dy, const float* w, float* scratch, float* dx) {
          ConvInputGradient(conv, dy, w, scratch, dx);
        },
        gradient, weight,
        builder.CallScratch(conv.out_channels * kConvScratchVectors * builder.lanes()), padded);
  }
  if (padded == result) return;
  builder.ForEachGroup([window = node.window](const Context&, const float* from,
                                              float* dx) { Crop(window, from, dx); },
                       padded, result);
}

void LowerConvWeightGradient(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) return LowerWideConvWeightGradient(builder, node);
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
  const auto finish = [=](const float* partial, float* dw, float* db) {
    SumSamples(sets, pitch, partial, weights, dw);
    if (db != nullptr) SumSamples(sets, pitch, partial + weights * lanes, conv.out_channels, db);
  };
  if (SuitsRowWinograd(node.window)) {
    const RowWinograd rows(node.window);
    const int64_t each = rows.weight_points() * lanes;
    return builder.ForEachGroup(
        [=](const Context& context, const float* x, const float* dy, float* points, float* scratch,
            float* dw, float* db) {
          const int64_t group = context.first_sample / lanes;
          ConvWeightGradient(rows, x, dy, group < sets, scratch, points + group % sets * each);
          if (!context.last_turn) return;
          for (int64_t set = 0; set < sets; ++set)
            FinishWeightGradient(rows, points + set * each, scratch + set * pitch);
          finish(scratch, dw, db);
        },
        input, gradient, builder.SharedScratch(sets * each),
        builder.CallScratch(std::max(rows.scratch_floats(), sets * pitch)), weight_gradient,
        bias_gradient);
  }
  builder.ForEachGroup(
      [=](const Context& context, const float* x, const float* dy, float* partial, float* dw,
          float* db) {
        const int64_t group = context.first_sample / lanes;
        ConvWeightGradient(conv, x, dy, group < sets, partial + group % sets * pitch);
        if (context.last_turn) finish(partial, dw, db);
      },
      input, gradient, builder.SharedScratch(sets * pitch), weight_gradient, bias_gradient);
}

}  // namespace ddp::engine::cpu
