#include "worker/cuda/lower.h"

#include <map>

#include "common/text.h"
#include "worker/cuda/conv.h"
#include "worker/cuda/matmul.h"

namespace ddp::cuda {
namespace {

// The importer keeps every tensor below 2^31 values.
int32_t Small(int64_t size) { return static_cast<int32_t>(size); }

PoolAxis AxisOf(const Axis& axis) {
  return {Small(axis.in),     Small(axis.out),      Small(axis.kernel),
          Small(axis.stride), Small(axis.dilation), Small(axis.pad_before)};
}

// Adds one node's calls to a program. Calls outlive it, so they capture values, never `this`.
class NodeLowering {
 public:
  NodeLowering(CudaProgram& program, size_t index, cudnnHandle_t cudnn, cublasLtHandle_t cublas)
      : program_(program),
        graph_(program.graph()),
        index_(index),
        node_(graph_.nodes[index]),
        in_(node_.inputs),
        out_(node_.outputs),
        cudnn_(cudnn),
        cublas_(cublas) {}

  absl::Status Samples() {
    return Kernel([x = out_[0], count = Count(out_[0]),
                   size = Small(graph_.values[out_[0]].size)](const Frame& f) {
      return LoadSamples{f.source, f.at(x), count, size};
    });
  }

  absl::Status Conv() {
    const ValueId input = Operand(in_[0]);
    const ValueId weight = Operand(in_[1]);
    // cuDNN has fused engines for some shapes only. Finish does the same work for the others.
    if (!narrow() && CallConv(input, weight, in_[2], out_[0], node_.relu).ok())
      return absl::OkStatus();
    const ValueId output = Staging(out_[0]);
    DDP_RETURN_IF_ERROR(CallConv(input, weight, kNoValue, output, false));
    return FinishInto(out_[0], output, in_[2], node_.relu, node_.window.out_area());
  }

  absl::Status ConvInputGradient() {
    const ValueId gradient = Operand(in_[0]);
    const ValueId weight = Operand(in_[1]);
    const ValueId result = Staging(out_[0]);
    DDP_RETURN_IF_ERROR(CallConv(result, weight, kNoValue, gradient, false));
    return FinishInto(out_[0], result);
  }

  absl::Status ConvWeightGradient() {
    const ValueId input = Operand(in_[0]);
    const ValueId gradient = Operand(in_[1]);
    const ValueId result = Staging(out_[0]);
    DDP_RETURN_IF_ERROR(CallConv(input, result, kNoValue, gradient, false));
    DDP_RETURN_IF_ERROR(FinishInto(out_[0], result));
    return SumInto(out_[1], in_[1], node_.window.out_area());
  }

  absl::Status Linear() {
    const Dense& dense = node_.dense;
    const ValueId input = Operand(in_[0]);
    const ValueId weight = Operand(in_[1]);
    const MatmulProblem problem = {graph_.samples, dense.out, dense.in, false, !dense.transposed};
    if (CallMatmul(problem, input, weight, in_[2], node_.relu).ok()) return absl::OkStatus();
    DDP_RETURN_IF_ERROR(CallMatmul(problem, input, weight));
    return FinishInto(out_[0], out_[0], in_[2], node_.relu);
  }

  absl::Status LinearInputGradient() {
    const Dense& dense = node_.dense;
    const ValueId gradient = Operand(in_[0]);
    return CallMatmul({graph_.samples, dense.in, dense.out, false, dense.transposed}, gradient,
                      Operand(in_[1]));
  }

  absl::Status LinearWeightGradient() {
    const Dense& dense = node_.dense;
    const ValueId input = Operand(in_[0]);
    const ValueId gradient = Operand(in_[1]);
    DDP_RETURN_IF_ERROR(
        dense.transposed
            ? CallMatmul({dense.in, dense.out, graph_.samples, true}, input, gradient)
            : CallMatmul({dense.out, dense.in, graph_.samples, true}, gradient, input));
    return SumInto(out_[1], in_[1], 1);
  }

  absl::Status Pool() {
    return Kernel([node = node_, count = Count(out_[0])](const Frame& f) {
      return MaxPool{f.at(node.inputs[0]),
                     f.at(node.outputs[0]),
                     f.at<int32_t>(node.outputs[1]),
                     AxisOf(node.window.rows),
                     AxisOf(node.window.columns),
                     count,
                     node.relu};
    });
  }

  absl::Status PoolGradient() {
    return Kernel([node = node_, count = Count(out_[0])](const Frame& f) {
      return MaxPoolGradient{f.at(node.inputs[0]),        f.at<int32_t>(node.inputs[1]),
                             f.at(node.outputs[0]),       AxisOf(node.window.rows),
                             AxisOf(node.window.columns), count};
    });
  }

  // A node with one input passes it twice.
  template <typename Arguments>
  absl::Status Elementwise() {
    return Kernel(
        [a = in_.front(), b = in_.back(), out = out_[0], count = Count(out_[0])](const Frame& f) {
          return Arguments{f.at(a), f.at(b), f.at(out), count};
        });
  }

  absl::Status Loss() {
    const ValueId scores = program_.AddScratch(index_, graph_.samples * int64_t{sizeof(Totals)});
    DDP_RETURN_IF_ERROR(Kernel([scores, logits = in_[0], gradient = out_[1],
                                samples = Small(graph_.samples),
                                classes = Small(graph_.values[in_[0]].size)](const Frame& f) {
      return CrossEntropy{f.source, f.at(logits), f.at(scores), f.at(gradient), samples, classes};
    }));
    return SumInto(out_[0], scores, 1);
  }

 private:
  bool narrow() const { return graph_.precision == Precision::kBf16; }
  int32_t Count(ValueId id) const { return Small(graph_.Floats(id)); }

  template <typename MakeArguments>
  absl::Status Kernel(MakeArguments make) {
    program_.AddCall(index_, [make](const Frame& f) {
      return ToStatus(Launch(make(f), f.lane.stream), "a kernel launch");
    });
    return absl::OkStatus();
  }

  // Where a library reads or writes `id`: the value itself, or room for it in bfloat16.
  ValueId Staging(ValueId id) {
    return narrow() ? program_.AddScratch(index_, graph_.Floats(id) * int64_t{sizeof(Bfloat16)})
                    : id;
  }

  ValueId Operand(ValueId id) {
    const ValueId staged = Staging(id);
    if (staged == id) return id;
    Kernel([=, count = Count(id)](const Frame& f) {
      return Narrow{f.at(id), f.at<Bfloat16>(staged), count};
    }).IgnoreError();
    return staged;
  }

  absl::Status FinishInto(ValueId out, ValueId staged, ValueId bias = kNoValue, bool relu = false,
                          int64_t area = 1) {
    if (staged == out && bias == kNoValue && !relu) return absl::OkStatus();
    return Kernel(
        [=, count = Count(out), channels = bias == kNoValue ? 1 : Count(bias)](const Frame& f) {
          return Finish{staged == out ? nullptr : f.at<Bfloat16>(staged),
                        f.at(bias),
                        f.at(out),
                        count,
                        channels,
                        Small(area),
                        relu};
        });
  }

  absl::Status SumInto(ValueId out, ValueId in, int64_t area) {
    if (out == kNoValue) return absl::OkStatus();
    return Kernel([=, samples = graph_.samples, channels = Count(out)](const Frame& f) {
      return SumChannels{f.at(in), f.at(out), samples, channels, Small(area)};
    });
  }

  absl::Status CallConv(ValueId input, ValueId weight, ValueId bias, ValueId output, bool relu) {
    DDP_ASSIGN_OR_RETURN(const CudnnConv conv,
                         CudnnConv::Plan(cudnn_, {node_.op, node_.window, graph_.samples,
                                                  graph_.precision, bias != kNoValue, relu}));
    const ValueId workspace = program_.AddScratch(index_, conv.workspace_bytes());
    program_.AddCall(index_, [=](const Frame& f) {
      return conv.Run(f.lane.cudnn, f.at(input), f.at(weight), f.at(bias), f.at(output),
                      f.at(workspace));
    });
    return absl::OkStatus();
  }

  absl::Status CallMatmul(MatmulProblem problem, ValueId left, ValueId right,
                          ValueId bias = kNoValue, bool relu = false) {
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

  CudaProgram& program_;
  const Graph& graph_;
  size_t index_;
  const Node& node_;
  const std::vector<ValueId>& in_;
  const std::vector<ValueId>& out_;
  cudnnHandle_t cudnn_;
  cublasLtHandle_t cublas_;
};

const std::map<Op, absl::Status (NodeLowering::*)()>& Lowerings() {
  static const std::map<Op, absl::Status (NodeLowering::*)()> table = {
      {Op::kLoadSamples, &NodeLowering::Samples},
      {Op::kConv, &NodeLowering::Conv},
      {Op::kConvInputGradient, &NodeLowering::ConvInputGradient},
      {Op::kConvWeightGradient, &NodeLowering::ConvWeightGradient},
      {Op::kLinear, &NodeLowering::Linear},
      {Op::kLinearInputGradient, &NodeLowering::LinearInputGradient},
      {Op::kLinearWeightGradient, &NodeLowering::LinearWeightGradient},
      {Op::kMaxPool, &NodeLowering::Pool},
      {Op::kMaxPoolGradient, &NodeLowering::PoolGradient},
      {Op::kRelu, &NodeLowering::Elementwise<ReluGradient>},
      {Op::kReluGradient, &NodeLowering::Elementwise<ReluGradient>},
      {Op::kAdd, &NodeLowering::Elementwise<Add>},
      {Op::kCrossEntropy, &NodeLowering::Loss},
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
