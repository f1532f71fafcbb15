#include "worker/cpu/lower.h"

#include "common/stopwatch.h"
#include "worker/cpu/kernels/elementwise.h"
#include "worker/cpu/kernels/layout.h"
#include "worker/cpu/kernels/loss.h"
#include "worker/cpu/kernels/pool.h"

namespace ddp::cpu {
namespace {

void LowerLoadSamples(ProgramBuilder& builder, const Node& node) {
  builder.ForEachGroup(
      [](const Context& context, float* x) {
        const Stopwatch watch;
        LoadSamples(*context.data, context.samples, x);
        *context.load_seconds += watch.Seconds();
      },
      builder.Out(node.outputs[0], Layout::kLanes));
}

void LowerMaxPool(ProgramBuilder& builder, const Node& node) {
  const int input = builder.In(node.inputs[0], Layout::kLanes);
  builder.ForEachGroup([pool = LanePool(node.window), relu = node.relu](
                           const Context&, const float* x, float* y,
                           float* choice) { MaxPoolForward(pool, x, relu, y, choice); },
                       input, builder.Out(node.outputs[0], Layout::kLanes),
                       builder.Out(node.outputs[1], Layout::kLanes));
}

void LowerMaxPoolGradient(ProgramBuilder& builder, const Node& node) {
  const int gradient = builder.In(node.inputs[0], Layout::kLanes);
  builder.ForEachGroup(
      [pool = LanePool(node.window)](const Context&, const float* dy, const float* choice,
                                     float* dx) { MaxPoolGradient(pool, dy, choice, dx); },
      gradient, builder.In(node.inputs[1], Layout::kLanes),
      builder.Out(node.outputs[0], Layout::kLanes));
}

// Works in the layout of the last input. A node with one input passes it twice.
template <void (*kKernel)(const float*, const float*, int64_t, float*)>
void LowerElementwise(ProgramBuilder& builder, const Node& node) {
  const Layout layout = builder.LayoutOf(node.inputs.back());
  const Value& value = builder.value(node.outputs[0]);
  const int64_t width = layout == Layout::kLanes ? builder.lanes()
                        : value.per_sample       ? builder.samples()
                                                 : 1;
  const auto kernel = [count = value.size * width](const Context&, const float* a, const float* b,
                                                   float* out) { kKernel(a, b, count, out); };
  const int first = builder.In(node.inputs.front(), layout);
  const int last = builder.In(node.inputs.back(), layout);
  const int out = builder.Out(node.outputs[0], layout);
  layout == Layout::kLanes ? builder.ForEachGroup(kernel, first, last, out)
                           : builder.Once(kernel, first, last, out);
}

void LowerCrossEntropy(ProgramBuilder& builder, const Node& node) {
  const int scores = builder.In(node.inputs[0], Layout::kLanes);
  builder.ForEachGroup(
      [classes = builder.value(node.inputs[0]).size](const Context& context, const float* logits,
                                                     float* totals, float* gradient) {
        const Totals group =
            CrossEntropy(logits, classes, context.data->labels.data(), context.samples, gradient);
        totals[0] = (context.first_group ? 0 : totals[0]) + group.loss;
        totals[1] = (context.first_group ? 0 : totals[1]) + group.correct;
      },
      scores, builder.Out(node.outputs[0]), builder.Out(node.outputs[1], Layout::kLanes));
}

}  // namespace

const std::map<Op, Lowering>& KernelTable() {
  static const std::map<Op, Lowering> table = {
      {Op::kLoadSamples, LowerLoadSamples},
      {Op::kConv, LowerConv},
      {Op::kConvInputGradient, LowerConvInputGradient},
      {Op::kConvWeightGradient, LowerConvWeightGradient},
      {Op::kLinear, LowerLinear},
      {Op::kLinearInputGradient, LowerLinearInputGradient},
      {Op::kLinearWeightGradient, LowerLinearWeightGradient},
      {Op::kMaxPool, LowerMaxPool},
      {Op::kMaxPoolGradient, LowerMaxPoolGradient},
      {Op::kRelu, LowerElementwise<ReluGradient>},  // x where x > 0 is x's own gradient rule.
      {Op::kReluGradient, LowerElementwise<ReluGradient>},
      {Op::kAdd, LowerElementwise<Add>},
      {Op::kCrossEntropy, LowerCrossEntropy},
  };
  return table;
}

absl::StatusOr<std::unique_ptr<CpuProgram>> Lower(const Graph& graph) {
  ProgramBuilder builder(graph);
  for (const Node& node : graph.nodes) {
    try {
      KernelTable().at(node.op)(builder, node);
    } catch (const std::exception& error) {  // From oneDNN.
      return absl::InternalError(
          absl::StrCat("no CPU kernel for \"", node.name, "\": ", error.what()));
    }
  }
  return std::move(builder).Finish();
}

}  // namespace ddp::cpu
