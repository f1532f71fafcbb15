#include "worker/engine/graph/graph.h"

#include <map>

#include "worker/engine/graph/memory_plan.h"

namespace ddp::engine {

ValueId Graph::AddConstants(const std::vector<float>& numbers) {
  const int64_t offset = std::ssize(constants);
  constants.insert(constants.end(), numbers.begin(), numbers.end());
  constants.resize(RoundUp(std::ssize(constants), kAlignment));
  return AddValue({std::ssize(numbers), Storage::kConstants, offset});
}

bool Graph::MayOverwrite(ValueId input, ValueId output) const {
  int64_t readers = 0;
  for (const Node& node : nodes)
    readers += std::count(node.inputs.begin(), node.inputs.end(), input);
  return readers == 1 && values[input].narrow == values[output].narrow &&
         values[input].storage == Storage::kWorkspace &&
         values[output].storage == Storage::kWorkspace;
}

Range Graph::NodesFor(Range sums) const {
  const auto complete_from = [&](int64_t offset) {
    int64_t end = std::ssize(nodes);
    const auto reaches = [&](ValueId id) {
      return id != kNoValue && values[id].storage == Storage::kSums &&
             values[id].offset + values[id].size > offset;
    };
    while (offset > 0 && end > 0 &&
           std::none_of(nodes[end - 1].outputs.begin(), nodes[end - 1].outputs.end(), reaches)) {
      --end;
    }
    return end;
  };
  return {complete_from(sums.end), complete_from(sums.first)};
}

const char* NameOf(Op op) {
  static const std::map<Op, const char*> names = {
      {Op::kLoad, "load"},
      {Op::kMap, "formula"},
      {Op::kIntegerMap, "integers"},
      {Op::kAssemble, "assemble"},
      {Op::kSum, "sum"},
      {Op::kResample, "resample"},
      {Op::kGather, "gather"},
      {Op::kScatter, "scatter"},
      {Op::kTopK, "top k"},
      {Op::kMatMul, "matrix product"},
      {Op::kLinear, "linear"},
      {Op::kLinearInputGradient, "linear input gradient"},
      {Op::kLinearWeightGradient, "linear weight gradient"},
      {Op::kConv, "conv"},
      {Op::kConvInputGradient, "conv input gradient"},
      {Op::kConvWeightGradient, "conv weight gradient"},
      {Op::kMaxPool, "max pool"},
      {Op::kMaxPoolGradient, "max pool gradient"},
      {Op::kSoftmax, "softmax"},
      {Op::kSoftmaxGradient, "softmax gradient"},
      {Op::kLayerNorm, "layer norm"},
      {Op::kLayerNormGradient, "layer norm gradient"},
      {Op::kBatchNorm, "batch norm"},
      {Op::kBatchNormGradient, "batch norm gradient"},
      {Op::kCrossEntropy, "cross entropy"},
      {Op::kAttention, "attention"},
      {Op::kAttentionGradient, "attention gradient"},
  };
  return names.at(op);
}

int64_t MultiplyAdds(const Node& node) {
  if (node.op == Op::kMatMul) return node.views[0].size() * node.views[1].shape.back();
  if (node.op >= Op::kLinear && node.op <= Op::kLinearWeightGradient)
    return node.dense.rows * node.dense.in * node.dense.out;
  if (node.op >= Op::kConv && node.op <= Op::kConvWeightGradient)
    return node.window.batch * node.window.weights() * node.window.out_area();
  // As many as in the two or four products that it stands for.
  if (node.op == Op::kAttention || node.op == Op::kAttentionGradient) {
    const int64_t queries = node.views[0].shape[2];
    return (node.op == Op::kAttention ? 1 : 2) * queries *
           (node.views[1].size() + node.views[2].size());
  }
  return 0;
}

int64_t MultiplyAdds(const Graph& graph) {
  int64_t count = 0;
  for (const Node& node : graph.nodes) count += MultiplyAdds(node);
  return count;
}

}  // namespace ddp::engine
