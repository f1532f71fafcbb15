// The nodes that cuDNN and cuBLASLt compute.

#include "worker/cuda/conv.h"
#include "worker/cuda/node_lowering.h"

namespace ddp::cuda {

absl::Status NodeLowering::Conv() {
  const ValueId input = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  // cuDNN has fused engines for some shapes only. Finish does the same work for the others.
  if (!narrow() && CallConv(input, weight, in_[2], out_[0], node_.relu).ok())
    return absl::OkStatus();
  const ValueId output = Staging(out_[0]);
  DDP_RETURN_IF_ERROR(CallConv(input, weight, kNoValue, output, false));
  FinishInto(out_[0], output, in_[2], node_.relu,
             node_.window.channels_last ? 1 : node_.window.out_area());
  return absl::OkStatus();
}

absl::Status NodeLowering::ConvInputGradient() {
  const ValueId gradient = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  const ValueId result = Staging(out_[0]);
  DDP_RETURN_IF_ERROR(CallConv(result, weight, kNoValue, gradient, false));
  FinishInto(out_[0], result);
  return absl::OkStatus();
}

absl::Status NodeLowering::ConvWeightGradient() {
  const Window& window = node_.window;
  const ValueId input = Operand(in_[0]);
  const ValueId gradient = Operand(in_[1]);
  const ValueId result = Staging(out_[0]);
  DDP_RETURN_IF_ERROR(CallConv(input, result, kNoValue, gradient, false));
  FinishInto(out_[0], result);
  if (window.channels_last) {
    SumInto(out_[1], in_[1], {1, window.batch * window.out_area(), window.out_channels});
  } else if (out_[1] != kNoValue) {
    Kernel([window, dy = in_[1], out = out_[1]](const Frame& f) {
      return SumChannels{f.at(dy), f.at(out), window.batch, Small(window.out_channels),
                         Small(window.out_area())};
    });
  }
  return absl::OkStatus();
}

std::pair<ValueId, bool> NodeLowering::Matrices(size_t input) {
  Strided view = node_.views[input];
  const bool transposed = !view.HasRows();
  if (transposed) {
    for (Shape* sizes : {&view.shape, &view.strides})
      std::swap(sizes->back(), (*sizes)[sizes->size() - 2]);
  }
  ValueId packed = in_[input];
  if (!view.IsAllOf(Count(packed))) {
    packed = Scratch(view.size());
    Place(in_[input], view, packed, Strided::Contiguous(view.shape), false);
  }
  return {Operand(packed), transposed};
}

absl::Status NodeLowering::MatMul() {
  const Shape& shape = node_.views[0].shape;
  const int64_t rows = shape[shape.size() - 2];
  const auto [left, left_transposed] = Matrices(0);
  const auto [right, right_transposed] = Matrices(1);
  MatmulProblem problem = {rows, node_.views[1].shape.back(), shape.back(), left_transposed,
                           right_transposed};
  problem.batch = Volume(shape) / rows / shape.back();
  return CallMatmul(problem, left, right);
}

absl::Status NodeLowering::Linear() {
  const Dense& dense = node_.dense;
  const ValueId input = Operand(in_[0]);
  const ValueId weight = Operand(in_[1]);
  const MatmulProblem problem = {dense.rows, dense.out, dense.in, false, !dense.transposed};
  if (CallMatmul(problem, input, weight, in_[2], node_.relu).ok()) return absl::OkStatus();
  DDP_RETURN_IF_ERROR(CallMatmul(problem, input, weight));
  FinishInto(out_[0], out_[0], in_[2], node_.relu);
  return absl::OkStatus();
}

absl::Status NodeLowering::LinearInputGradient() {
  const Dense& dense = node_.dense;
  const ValueId gradient = Operand(in_[0]);
  return CallMatmul({dense.rows, dense.in, dense.out, false, dense.transposed}, gradient,
                    Operand(in_[1]));
}

absl::Status NodeLowering::LinearWeightGradient() {
  const Dense& dense = node_.dense;
  const ValueId input = Operand(in_[0]);
  const ValueId gradient = Operand(in_[1]);
  SumInto(out_[1], in_[1], {1, dense.rows, dense.out});
  return dense.transposed ? CallMatmul({dense.in, dense.out, dense.rows, true}, input, gradient)
                          : CallMatmul({dense.out, dense.in, dense.rows, true}, gradient, input);
}

ValueId NodeLowering::Staging(ValueId id) {
  return narrow() ? program_.AddScratch(index_, Count(id) * int64_t{sizeof(Bfloat16)}) : id;
}

ValueId NodeLowering::Operand(ValueId id) {
  const ValueId staged = Staging(id);
  if (staged != id)
    Kernel([=, count = Count(id)](const Frame& f) {
      return Narrow{f.at(id), f.at<Bfloat16>(staged), count};
    });
  return staged;
}

void NodeLowering::FinishInto(ValueId out, ValueId staged, ValueId bias, bool relu, int64_t area) {
  if (staged == out && bias == kNoValue && !relu) return;
  Kernel([=, count = Count(out), channels = bias == kNoValue ? 1 : Count(bias)](const Frame& f) {
    return Finish{staged == out ? nullptr : f.at<Bfloat16>(staged),
                  f.at(bias),
                  f.at(out),
                  count,
                  channels,
                  Small(area),
                  relu};
  });
}

absl::Status NodeLowering::CallConv(ValueId input, ValueId weight, ValueId bias, ValueId output,
                                    bool relu) {
  DDP_ASSIGN_OR_RETURN(
      const CudnnConv conv,
      CudnnConv::Plan(cudnn_, {node_.op, node_.window, graph_.precision, bias != kNoValue, relu}));
  const ValueId workspace = program_.AddScratch(index_, conv.workspace_bytes());
  program_.AddCall(index_, [=](const Frame& f) {
    return conv.Run(f.lane.cudnn, f.at(input), f.at(weight), f.at(bias), f.at(output),
                    f.at(workspace));
  });
  return absl::OkStatus();
}

absl::Status NodeLowering::CallMatmul(MatmulProblem problem, ValueId left, ValueId right,
                                      ValueId bias, bool relu) {
  problem.precision = graph_.precision;
  problem.bias = bias != kNoValue;
  problem.relu = relu;
  DDP_ASSIGN_OR_RETURN(const Matmul matmul, Matmul::Plan(cublas_, problem));
  const ValueId workspace = program_.AddScratch(index_, matmul.workspace_bytes());
  program_.AddCall(index_, [=, out = out_[0]](const Frame& f) {
    return matmul.Run(f.lane.stream, f.at(left), f.at(right), f.at(bias), f.at(out),
                      f.at(workspace));
  });
  return absl::OkStatus();
}

}  // namespace ddp::cuda
