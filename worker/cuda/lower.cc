#include "worker/cuda/lower.h"

#include <map>

#include "common/text.h"
#include "worker/cuda/node_lowering.h"

namespace ddp::cuda {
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
      {Op::kSoftmaxGradient, &NodeLowering::Softmax},
      {Op::kLayerNorm, &NodeLowering::LayerNorm},
      {Op::kLayerNormGradient, &NodeLowering::LayerNormGradient},
      {Op::kBatchNorm, &NodeLowering::BatchNorm},
      {Op::kBatchNormGradient, &NodeLowering::BatchNormGradient},
      {Op::kCrossEntropy, &NodeLowering::CrossEntropy},

  };
  return table;
}

}  // namespace

std::vector<Op> KernelTable() {
  std::vector<Op> ops;
  for (const auto& [op, lowering] : Lowerings()) ops.push_back(op);
  return ops;
}

absl::StatusOr<std::unique_ptr<CudaProgram>> Lower(const Graph& graph, cudnnHandle_t cudnn,
                                                   cublasLtHandle_t cublas) {
  auto program = std::make_unique<CudaProgram>(graph);
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    NodeLowering lowering(*program, index, cudnn, cublas);
    const absl::Status lowered = (lowering.*Lowerings().at(node.op))();
    if (!lowered.ok())
      return BadInput("no GPU kernel for node ", Quoted(node.name), ": ", lowered.message());
  }
  program->PlanWorkspace();
  return program;
}

}  // namespace ddp::cuda
