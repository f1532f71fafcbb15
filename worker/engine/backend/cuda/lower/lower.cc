#include "worker/engine/backend/cuda/lower/lower.h"

#include <map>

#include "common/base/text.h"

namespace ddp::engine::cuda {
namespace {

const std::map<Op, absl::Status (NodeLowering::*)()>& Lowerings() {
  static const std::map<Op, absl::Status (NodeLowering::*)()> table = {
      {Op::kLoad, &NodeLowering::Load},
      {Op::kMap, &NodeLowering::Map},
      {Op::kAssemble, &NodeLowering::Assemble},
      {Op::kSum, &NodeLowering::Sum},
      {Op::kResample, &NodeLowering::Resample},
      {Op::kGather, &NodeLowering::Gather},
      {Op::kScatter, &NodeLowering::Scatter},
      {Op::kIntegerMap, &NodeLowering::Integers},
      {Op::kTopK, &NodeLowering::TopK},
      {Op::kMatMul, &NodeLowering::MatMul},
      {Op::kLinear, &NodeLowering::Linear},
      {Op::kLinearInputGradient, &NodeLowering::LinearInputGradient},
      {Op::kLinearWeightGradient, &NodeLowering::LinearWeightGradient},
      {Op::kConv, &NodeLowering::Conv},
      {Op::kConvInputGradient, &NodeLowering::ConvInputGradient},
      {Op::kConvWeightGradient, &NodeLowering::ConvWeightGradient},
      {Op::kMaxPool, &NodeLowering::Pool},
      {Op::kMaxPoolGradient, &NodeLowering::PoolGradient},
      {Op::kSoftmax, &NodeLowering::Softmax},
      {Op::kSoftmaxGradient, &NodeLowering::SoftmaxGradient},
      {Op::kLayerNorm, &NodeLowering::LayerNorm},
      {Op::kLayerNormGradient, &NodeLowering::LayerNormGradient},
      {Op::kBatchNorm, &NodeLowering::BatchNorm},
      {Op::kBatchNormGradient, &NodeLowering::BatchNormGradient},
      {Op::kCrossEntropy, &NodeLowering::CrossEntropy},
      {Op::kAttention, &NodeLowering::Attention},
      {Op::kAttentionGradient, &NodeLowering::Attention},
  };
  return table;
}

Node WithoutPointwiseConv(Node node) {
  static const std::map<Op, Op> linear = {{Op::kConv, Op::kLinear},
                                          {Op::kConvInputGradient, Op::kLinearInputGradient},
                                          {Op::kConvWeightGradient, Op::kLinearWeightGradient}};
  const Window& window = node.window;
  if (linear.contains(node.op) && IsPlainGemm(window)) {
    node.op = linear.at(node.op);
    node.dense = {window.in_channels, window.out_channels, false, window.batch * window.out_area()};
  }
  return node;
}

}  // namespace

std::vector<Op> KernelTable() {
  std::vector<Op> ops;
  for (const auto& [op, lowering] : Lowerings()) ops.push_back(op);
  return ops;
}

absl::StatusOr<std::unique_ptr<CudaProgram>> Lower(const Graph& graph, Planners planners) {
  ProgramBuilder program(graph);
  Copies copies;
  for (int64_t index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node node = WithoutPointwiseConv(graph.nodes[index]);
    program.BeginNode(index);
    NodeLowering lowering(program, node, planners, copies);
    const absl::Status lowered = (lowering.*Lowerings().at(node.op))();
    // A library's failure is this worker's, and another may do better.
    if (absl::IsInternal(lowered)) return Within(absl::StrCat("node ", Quoted(node.name)), lowered);
    if (!lowered.ok())
      return BadInput("no GPU kernel for node ", Quoted(node.name), ": ", lowered.message());
  }
  return std::move(program).Finish();
}

}  // namespace ddp::engine::cuda
