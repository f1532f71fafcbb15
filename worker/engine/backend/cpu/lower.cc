#include "worker/engine/backend/cpu/lower.h"

#include <cstring>

#include "common/base/stopwatch.h"
#include "worker/engine/backend/cpu/attention.h"
#include "worker/engine/backend/cpu/kernels/layer_norm.h"
#include "worker/engine/backend/cpu/kernels/layout.h"
#include "worker/engine/backend/cpu/kernels/loss.h"
#include "worker/engine/backend/cpu/kernels/map.h"
#include "worker/engine/backend/cpu/kernels/moves.h"
#include "worker/engine/backend/cpu/kernels/pool.h"
#include "worker/engine/backend/cpu/kernels/row_winograd.h"
#include "worker/engine/backend/cpu/kernels/wide_pool.h"
#include "worker/engine/backend/cpu/kernels/winograd.h"
#include "worker/engine/graph/picking.h"

namespace ddp::engine::cpu {
namespace {

using Buffers = const Elements*;

bool IsConv(const Node& node) { return node.op >= Op::kConv && node.op <= Op::kConvWeightGradient; }

std::string KernelName(const Graph& graph, const Node& node) {
  const bool winograd =
      IsConv(node) && (SuitsWinograd(node.window) || SuitsRowWinograd(node.window));
  return absl::StrCat(UsesLanes(graph, node) ? "narrow " : "", winograd ? "Winograd " : "",
                      IsDepthwise(node.window) && IsConv(node) ? "depthwise " : "",
                      NameOf(node.op));
}

void LowerLoad(ProgramBuilder& builder, const Node& node) {
  const Graph& graph = builder.graph();
  const bool lanes = std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& reader) {
    return UsesLanes(graph, reader) && reader.inputs[0] == node.outputs[0];
  });
  builder.OnNode(
      node,
      [lanes, field = node.field](const Context& context, Buffers out) {
        const Stopwatch watch;
        (lanes ? LoadSamples : LoadRows)(context.table->columns[field], context.samples, out[0]);
        *context.load_seconds += watch.Seconds();
      },
      {}, lanes ? Layout::kLanes : Layout::kRows);
}

// Spare lanes must stay finite, and their gradients zero. Sums and ReLUs see to that.
bool StaysInLanes(const ProgramBuilder& builder, const Node& node) {
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (!builder.graph().ReadsFlat(node, i)) return false;
  }
  const auto is_safe = [](const FusedExpr::Step& step) {
    return step.fn == Fn::kInput || step.fn == Fn::kAdd || step.fn == Fn::kRelu ||
           step.fn == Fn::kGate;
  };
  return std::all_of(node.expr.steps.begin(), node.expr.steps.end(), is_safe) &&
         std::any_of(node.inputs.begin(), node.inputs.end(),
                     [&](ValueId id) { return builder.LayoutOf(id) == Layout::kLanes; });
}

void LowerMap(ProgramBuilder& builder, const Node& node) {
  const bool lanes = StaysInLanes(builder, node);
  int64_t count = builder.value(node.outputs[0]).size;
  std::vector<Strided> views = node.views;
  if (lanes) {
    count = count / builder.samples() * builder.lanes();
    views.assign(views.size(), Strided::Contiguous({count}));
  }
  builder.OnNode(
      node,
      [count, plan = MapPlan(node.expr, views)](const Context& context, Buffers buffers) {
        RunMap(plan, {0, count}, context.key, buffers);
      },
      {}, lanes ? Layout::kLanes : Layout::kNarrow);
}

void LowerIntegerMap(ProgramBuilder& builder, const Node& node) {
  const int64_t count = builder.value(node.outputs[0]).size / node.integers.y_parts;
  builder.OnNode(node, [count, map = node.integers](const Context&, Buffers b) {
    for (int64_t i = 0; i < count; ++i) map.Compute(b[0], b[1], b[2], i);
  });
}

void LowerTopK(ProgramBuilder& builder, const Node& node) {
  const int64_t count = builder.value(node.outputs[0]).size / node.slab.outer;
  builder.OnNode(node, [count, node](const Context&, Buffers b) {
    RankRows(node.slab, count, node.largest, b[0], b[1]);
  });
}

void LowerAssemble(ProgramBuilder& builder, const Node& node) {
  const int output = builder.Out(node.outputs[0]);
  if (node.overlapping) {
    builder.Once([size = builder.value(node.outputs[0]).size](
                     const Context&, float* y) { std::fill_n(y, size, 0.0F); },
                 output);
  }
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    builder.Once([views = Coalesced({node.views[i], node.targets[i]}), adds = node.overlapping](
                     const Context&, const float* part,
                     float* y) { PlacePart(views[0], part, views[1], adds, y); },
                 builder.In(node.inputs[i]), output);
  }
}

void LowerMaxPool(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) {
    return builder.OnNode(node, [node](const Context&, Buffers b) {
      WideMaxPool(node.window, b[0], node.relu, b[1], b[2]);
    });
  }
  builder.OnNode(
      node,
      [pool = LanePool(node.window), relu = node.relu](const Context&, Buffers b) {
        MaxPoolForward(pool, b[0], relu, b[1], b[2]);
      },
      {}, Layout::kLanes);
}

void LowerMaxPoolGradient(ProgramBuilder& builder, const Node& node) {
  if (node.window.channels_last) {
    return builder.OnNode(node, [node](const Context&, Buffers b) {
      WideMaxPoolGradient(node.window, b[0], b[1], b[2]);
    });
  }
  builder.OnNode(
      node,
      [pool = LanePool(node.window)](const Context&, Buffers b) {
        MaxPoolGradient(pool, b[0], b[1], b[2]);
      },
      {}, Layout::kLanes);
}

void LowerAttention(ProgramBuilder& builder, const Node& node) {
  const Attention attention(node);
  builder.OnNode(
      node, [attention](const Context& context, Buffers b) { attention.Run(context.key, b); },
      {builder.CallScratch(attention.scratch_floats())}, Layout::kNarrow);
}

void LowerCrossEntropy(ProgramBuilder& builder, const Node& node) {
  const ValueId scores = node.inputs[0];
  const int logits = builder.In(scores, builder.StoredAs(scores));
  const int labels = builder.In(node.inputs[1]);
  builder.Once(
      [slab = node.slab, options = node.loss](const Context&, Elements x, const float* y,
                                              const float* weights, float* scratch, float* sums,
                                              Elements dx) {
        const BatchStats stats = CrossEntropy(slab, options, x, y, weights, scratch, dx);
        std::memcpy(sums, &stats, sizeof stats);
      },
      logits, labels, builder.In(node.inputs[2]), builder.CallScratch(2 * node.slab.length),
      builder.Out(node.outputs[0]), builder.OutOver(node.outputs[1], scores));
}

// For a kernel that needs nothing but the node and its buffers.
template <void (*kKernel)(const Node&, Buffers)>
void Plain(ProgramBuilder& builder, const Node& node) {
  builder.OnNode(node, [node](const Context&, Buffers buffers) { kKernel(node, buffers); });
}

void RunSum(const Node& n, Buffers b) { SumSlab(n.slab, b[0], b[1]); }
void RunResample(const Node& n, Buffers b) { ResampleSlab(n.slab, *n.taps, b[0], b[1]); }
void RunGather(const Node& n, Buffers b) { GatherSlab(n.slab, n.views[0], b[0], b[1], b[2]); }
void RunScatter(const Node& n, Buffers b) {
  ScatterSlab(n.slab, n.views[0], n.combine, b[0], b[1], b[2]);
}
void RunSoftmax(const Node& n, Buffers b) { SoftmaxRows(n.slab, n.logarithm, b[0], b[1]); }
void RunSoftmaxGradient(const Node& n, Buffers b) {
  SoftmaxGradient(n.slab, n.logarithm, b[0], b[1], b[2]);
}

}  // namespace

bool UsesLanes(const Graph& graph, const Node& node) {
  // Packing the weights for the other kernel pays only once they outgrow the cache.
  constexpr int64_t kMaxWeights = 128 * int64_t{1024};
  if (node.op >= Op::kLinear && node.op <= Op::kLinearWeightGradient)
    return node.dense.rows == graph.samples && node.dense.in * node.dense.out <= kMaxWeights;
  return node.op >= Op::kConv && node.op <= Op::kMaxPoolGradient && !node.window.channels_last;
}

bool StaysFloat32(const Graph& graph, const Node& node) {
  return UsesLanes(graph, node) ||
         (IsConv(node) && (SuitsWinograd(node.window) || IsDepthwise(node.window)));
}

const std::map<Op, Lowering>& KernelTable() {
  static const std::map<Op, Lowering> table = {
      {Op::kLoad, LowerLoad},
      {Op::kMap, LowerMap},
      {Op::kIntegerMap, LowerIntegerMap},
      {Op::kAssemble, LowerAssemble},
      {Op::kSum, Plain<RunSum>},
      {Op::kResample, Plain<RunResample>},
      {Op::kGather, Plain<RunGather>},
      {Op::kScatter, Plain<RunScatter>},
      {Op::kTopK, LowerTopK},
      {Op::kMatMul, LowerMatMul},
      {Op::kLinear, LowerLinear},
      {Op::kLinearInputGradient, LowerLinearInputGradient},
      {Op::kLinearWeightGradient, LowerLinearWeightGradient},
      {Op::kConv, LowerConv},
      {Op::kConvInputGradient, LowerConvInputGradient},
      {Op::kConvWeightGradient, LowerConvWeightGradient},
      {Op::kMaxPool, LowerMaxPool},
      {Op::kMaxPoolGradient, LowerMaxPoolGradient},
      {Op::kSoftmax, Plain<RunSoftmax>},
      {Op::kSoftmaxGradient, Plain<RunSoftmaxGradient>},
      {Op::kLayerNorm, Plain<LayerNormRows>},
      {Op::kLayerNormGradient, Plain<LayerNormGradient>},
      {Op::kBatchNorm, LowerBatchNorm},
      {Op::kBatchNormGradient, LowerBatchNormGradient},
      {Op::kCrossEntropy, LowerCrossEntropy},
      {Op::kAttention, LowerAttention},
      {Op::kAttentionGradient, LowerAttention},
  };
  return table;
}

std::unique_ptr<CpuProgram> Lower(const Graph& graph) {
  ProgramBuilder builder(graph);
  for (const Node& node : graph.nodes) {
    if (&node - graph.nodes.data() == graph.first_backward_node) builder.BeginBackward();
    builder.Label(KernelName(graph, node), 2 * static_cast<double>(MultiplyAdds(node)));
    KernelTable().at(node.op)(builder, node);
    builder.EndNode(node);
  }
  return std::move(builder).Finish();
}

}  // namespace ddp::engine::cpu
