// The nodes that cuDNN and cuBLASLt compute.

#include "worker/engine/backend/cuda/lower/node_lowering.h"

namespace ddp::engine::cuda {

absl::Status NodeLowering::Conv() {
  const ValueId input = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  const bool plain = in_[2] == kNoValue && !node_.relu;
  const ValueId output = plain ? Staging(out_[0]) : program_.AddScratch(Count(out_[0]), narrow());
  DDP_RETURN_IF_ERROR(CallConv(input, weight, output));
  FinishInto(out_[0], output, in_[2], node_.relu,
             node_.window.channels_last ? 1 : node_.window.out_area());
  return absl::OkStatus();
}

absl::Status NodeLowering::ConvInputGradient() {
  const ValueId gradient = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  const ValueId result = Staging(out_[0]);
  DDP_RETURN_IF_ERROR(CallConv(result, weight, gradient));
  FinishInto(out_[0], result);
  return absl::OkStatus();
}

absl::Status NodeLowering::ConvWeightGradient() {
  const Window& window = node_.window;
  const ValueId input = Operand(in_[0]);
  const ValueId gradient = Operand(in_[1]);
  const ValueId result = Staging(out_[0]);
  DDP_RETURN_IF_ERROR(CallConv(input, result, gradient));
  FinishInto(out_[0], result);
  if (out_[1] == kNoValue) return absl::OkStatus();
  if (window.channels_last) {
    SumColumns(out_[1], All(in_[1]), window.out_channels);
    return absl::OkStatus();
  }
  const ValueId by_sample = Scratch(window.batch * window.out_channels);
  Fusion planes("bias_gradient", Count(by_sample), window.out_area());
  planes.Write(PerRow(planes, by_sample), planes.Read(All(in_[1])).RowSum(), Fusion::Extent::kRows);
  program_.AddFusion(planes);
  SumInto(out_[1], by_sample, {1, window.batch, window.out_channels});
  return absl::OkStatus();
}

absl::Status NodeLowering::MatMul() {
  const Shape& shape = node_.views[0].shape;
  const int64_t rows = shape[shape.size() - 2];
  const auto [left, left_transposed] = Matrices(0);
  const auto [right, right_transposed] = Matrices(1);
  MatmulProblem problem = {rows, node_.views[1].shape.back(), shape.back(), left_transposed,
                           right_transposed};
  problem.batch = Volume(shape) / rows / shape.back();
  return CallMatmul(problem, left, right, out_[0]);
}

absl::Status NodeLowering::Linear() {
  const Dense& dense = node_.dense;
  const ValueId input = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  MatmulProblem problem = {dense.rows, dense.out, dense.in, false, !dense.transposed};
  // cuBLASLt wants the bias in the result's type.
  const ValueId bias = IsNarrow(out_[0]) ? Operand(in_[2]) : in_[2];
  const ValueId padded = PaddedRoom(out_[0], dense.out);
  problem.out_pitch = Pitch(dense.out);
  if (CallMatmul(problem, input, weight, padded, bias, node_.relu).ok()) {
    Unpad(out_[0], padded, dense.out);
    return absl::OkStatus();
  }
  // It lacks epilogues for some shapes.
  const ValueId product = Scratch(Count(out_[0]));
  problem.out_pitch = 0;
  DDP_RETURN_IF_ERROR(CallMatmul(problem, input, weight, product));
  FinishInto(out_[0], product, in_[2], node_.relu);
  return absl::OkStatus();
}

absl::Status NodeLowering::LinearInputGradient() {
  const Dense& dense = node_.dense;
  const ValueId gradient = Padded(in_[0], dense.out, narrow());
  MatmulProblem problem = {dense.rows, dense.in, dense.out, false, dense.transposed};
  problem.left_pitch = Pitch(dense.out);
  return CallMatmul(problem, gradient, Operand(in_[1]), out_[0]);
}

absl::Status NodeLowering::LinearWeightGradient() {
  const Dense& dense = node_.dense;
  const ValueId input = Operand(in_[0]);
  const ValueId gradient = Padded(in_[1], dense.out, narrow());
  if (out_[1] != kNoValue) SumColumns(out_[1], Rows(gradient, dense.out), dense.out);
  if (dense.transposed) {
    MatmulProblem problem = {dense.in, dense.out, dense.rows, true};
    problem.right_pitch = Pitch(dense.out);
    return CallMatmul(problem, input, gradient, out_[0]);
  }
  MatmulProblem problem = {dense.out, dense.in, dense.rows, true};
  problem.left_pitch = Pitch(dense.out);
  return CallMatmul(problem, gradient, input, out_[0]);
}

// Each is the forward pass's tensor of that name, or its gradient.
absl::Status NodeLowering::CallConv(ValueId input, ValueId weight, ValueId output) {
  DDP_ASSIGN_OR_RETURN(const CudnnPlan* const plan,
                       PlanConv(planners_.cudnn, {node_.op, node_.window, graph_.precision}));
  const ValueId workspace = Workspace(plan->workspace_bytes);
  const ValueId result = node_.op == Op::kConv                ? output
                         : node_.op == Op::kConvInputGradient ? input
                                                              : weight;
  program_.AddCall({input, weight, output}, {result, workspace}, [=](const Frame& f) {
    return RunConv(*plan, f.lane.cudnn, f.at(input), f.at(weight), f.at(output), f.at(workspace));
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::CallMatmul(MatmulProblem problem, ValueId left, ValueId right,
                                      ValueId out, ValueId bias, bool relu) {
  problem.precision = graph_.precision;
  problem.narrow_out = IsNarrow(out);
  problem.bias = bias != kNoValue;
  problem.relu = relu;
  Matmul matmul;
  if (planners_.has_gpu()) {
    DDP_ASSIGN_OR_RETURN(matmul, Matmul::Plan(planners_.cublas, problem));
  }
  const ValueId workspace = Workspace(matmul.workspace_bytes());
  program_.AddCall({left, right, bias}, {out, workspace}, [=](const Frame& f) {
    return matmul.Run(f.lane.stream, f.at(left), f.at(right), f.at(bias), f.at(out),
                      f.at(workspace));
  });
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
