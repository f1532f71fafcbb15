#include "worker/engine/graph/narrow_values.h"

#include <algorithm>

namespace ddp::engine {
namespace {

// Their results span a wide range, or are whole numbers.
bool WantsFloat32(const FusedExpr::Step& step) {
  constexpr Fn kFunctions[] = {Fn::kExp,   Fn::kLog,   Fn::kLog1p, Fn::kPow,
                               Fn::kFloor, Fn::kRound, Fn::kTrunc, Fn::kFmod};
  return std::ranges::count(kFunctions, step.fn) > 0;
}

// Indices, labels and integers, and all that they are computed from since the last product.
std::vector<bool> WholeNumbers(const Graph& graph) {
  std::vector<bool> whole(graph.values.size());
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const Op op = node->op;
    if (op == Op::kGather || op == Op::kScatter || op == Op::kCrossEntropy)
      whole[node->inputs[1]] = true;
    if (op == Op::kIntegerMap) whole[node->outputs[0]] = true;
    if (IsGemm(op) || std::ranges::none_of(node->outputs,
                                           [&](ValueId id) { return id != kNoValue && whole[id]; }))
      continue;
    for (const ValueId id : node->inputs) {
      if (id != kNoValue) whole[id] = true;
    }
  }
  return whole;
}

// Whether the node computes this output in bfloat16 under autocast.
bool ComesOutNarrow(const Graph& graph, const Node& node, size_t output) {
  const auto narrow = [&](ValueId id) { return graph.values[id].narrow; };
  switch (node.op) {
    case Op::kMap:
      if (node.origin == kNoValue && std::ranges::any_of(node.expr.steps, WantsFloat32))
        return false;
      [[fallthrough]];
    case Op::kAssemble:
      return !node.inputs.empty() && std::ranges::all_of(node.inputs, narrow);
    case Op::kResample:
    case Op::kGather:
    case Op::kMaxPool:
    case Op::kMaxPoolGradient:
    case Op::kBatchNorm:
      return output == 0 && narrow(node.inputs[0]);
    case Op::kLayerNormGradient:
    case Op::kBatchNormGradient:
      return output == 0 && narrow(node.inputs[1]);
    case Op::kCrossEntropy:
      return output == 1 && narrow(node.inputs[0]);
    case Op::kLinearWeightGradient:
    case Op::kConvWeightGradient:
      return false;
    case Op::kAttentionGradient:
      return true;
    default:
      return output == 0 && IsGemm(node.op);
  }
}

}  // namespace

bool IsGemm(Op op) {
  return (op >= Op::kMatMul && op <= Op::kConvWeightGradient) || op == Op::kAttention ||
         op == Op::kAttentionGradient;
}

void MarkNarrowValues(Graph& graph) {
  if (graph.precision != Precision::kBf16) return;
  const std::vector<bool> whole = WholeNumbers(graph);
  std::vector<bool> by_gemm(whole.size());
  std::vector<bool> by_others(whole.size());
  std::vector<bool> by_float32(whole.size());
  const auto stays = [&](const Node& node) {
    return graph.stays_float32 != nullptr && graph.stays_float32(graph, node);
  };
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.inputs) {
      if (id != kNoValue)
        (stays(node) ? by_float32 : IsGemm(node.op) ? by_gemm : by_others)[id] = true;
    }
  }
  for (const Node& node : graph.nodes) {
    if (stays(node)) continue;
    for (size_t output = 0; output < node.outputs.size(); ++output) {
      const ValueId id = node.outputs[output];
      if (id == kNoValue || whole[id] || by_float32[id] ||
          graph.values[id].storage != Storage::kWorkspace)
        continue;
      // A table's gradient is added up in place, and would be rounded again and again. cuDNN
      // keeps attention's statistics in float32.
      if (node.op == Op::kScatter || node.op == Op::kTopK ||
          (node.op == Op::kAttention && output > 0))
        continue;
      const bool only_an_operand = by_gemm[id] && !by_others[id];
      graph.values[id].narrow = only_an_operand || ComesOutNarrow(graph, node, output);
    }
  }
}

}  // namespace ddp::engine
