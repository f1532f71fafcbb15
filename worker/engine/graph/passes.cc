#include "worker/engine/graph/passes.h"

#include "common/base/text.h"
#include "worker/engine/graph/narrow_values.h"

namespace ddp::engine {
namespace {

// Kernels index a micro-batch's tensors with 32 bits.
void CheckSizes(const Graph& graph) {
  constexpr int64_t kLargest = std::numeric_limits<int32_t>::max();
  for (const Node& node : graph.nodes) {
    for (const ValueId id : node.outputs) {
      if (id == kNoValue || graph.values[id].size <= kLargest) continue;
      Refuse("node ", Quoted(node.name), " makes ", WithCommas(graph.values[id].size),
             " values; the limit is ", WithCommas(kLargest), ". Use a smaller micro_batch.");
    }
  }
}

ValueId Simplify(Graph& graph, const Tensor& result) {
  ValueId value = Packed(graph, result);
  RemoveUnusedNodes(graph, value);
  value = OrderCanonically(graph, value);
  if (graph.fused_attention != FusedAttention::kNone) FuseAttention(graph, value);
  CheckSizes(graph);
  FuseIntoLayers(graph, value);
  FuseMaps(graph, value);
  return value;
}

}  // namespace

void MoveToSums(Graph& graph, ValueId value, int64_t offset) {
  const int64_t size = graph.values[value].size;
  // Ranks add to a finished part of the sums while later nodes run, so none may read from there.
  const bool is_read = std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const Node& node) {
    return std::count(node.inputs.begin(), node.inputs.end(), value) > 0;
  });
  if (is_read || graph.values[value].storage != Storage::kWorkspace) {
    FusedExpr copy;
    copy.results = {copy.Input(0)};
    value = Map(graph, copy, {{graph, value, Strided::Contiguous({size})}}, {size})[0].value;
  }
  graph.values[value] = {size, Storage::kSums, offset};
  graph.sums_size = std::max(graph.sums_size, offset + size);
}

void RemoveUnusedNodes(Graph& graph, ValueId result) {
  std::vector<bool> used(graph.values.size());
  const auto is_used = [&](ValueId id) {
    return id != kNoValue &&
           (used[id] || id == result || graph.values[id].storage == Storage::kSums);
  };
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    // A BatchNorm tracks its statistics even if the loss does not read its result.
    const bool tracks =
        node->op == Op::kBatchNorm && graph.values[node->inputs[3]].storage == Storage::kWeights;
    if (!tracks && std::none_of(node->outputs.begin(), node->outputs.end(), is_used)) {
      node->op = Op::kCount;
      continue;
    }
    for (const ValueId input : node->inputs) {
      if (input != kNoValue) used[input] = true;
    }
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op == Op::kCount; });
}

void FinishForward(Graph& graph, const Tensor& result) {
  MoveToSums(graph, Simplify(graph, result), 0);
  MarkNarrowValues(graph);
  graph.placed.clear();
}

void FinishWithGradients(Graph& graph, const Tensor& result, int64_t trained_size) {
  const ValueId stats = Simplify(graph, result);
  MoveToSums(graph, stats, trained_size);
  Differentiate(graph, stats, trained_size);
  RemoveUnusedNodes(graph, kNoValue);
  FuseMaps(graph, kNoValue);
  MarkNarrowValues(graph);
  graph.placed.clear();
}

}  // namespace ddp::engine
