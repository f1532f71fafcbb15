#include "worker/engine/backend/cuda/libraries/conv.h"

#include <absl/strings/str_join.h>
#include <absl/strings/substitute.h>

#include "worker/engine/graph/layers.h"

namespace ddp::engine::cuda {
namespace {

using Handle = Descriptors::Handle;

enum ConvTensorId : int64_t { kInput = 1, kWeight, kOutput };

Shape InputShape(const Window& w) { return {w.batch, w.in_channels, w.rows.in, w.columns.in}; }
Shape OutputShape(const Window& w) { return {w.batch, w.out_channels, w.rows.out, w.columns.out}; }
// cuDNN infers the groups from the weight's and the input's channels.
Shape WeightShape(const Window& w) {
  return {w.out_channels, w.in_channels / w.groups, w.rows.kernel, w.columns.kernel};
}

// The names under which each kind of convolution takes its parts.
struct ConvKind {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t input, weight, output, geometry, alpha, beta;
};

ConvKind KindOf(Op op) {
#define DDP_KIND(TYPE, PREFIX, X, W, Y)                                                       \
  ConvKind {                                                                                  \
    CUDNN_BACKEND_OPERATION_CONVOLUTION_##TYPE##_DESCRIPTOR, PREFIX##X, PREFIX##W, PREFIX##Y, \
        PREFIX##CONV_DESC, PREFIX##ALPHA, PREFIX##BETA                                        \
  }
  if (op == Op::kConv) return DDP_KIND(FORWARD, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_, X, W, Y);
  if (op == Op::kConvInputGradient)
    return DDP_KIND(BACKWARD_DATA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_, DX, W, DY);
  return DDP_KIND(BACKWARD_FILTER, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_, X, DW, DY);
#undef DDP_KIND
}

class ConvGraph {
 public:
  ConvGraph(Descriptors& descriptors, const ConvProblem& problem)
      : descriptors_(descriptors), problem_(problem), window_(problem.window) {}

  Handle Operation() {
    const ConvKind kind = KindOf(problem_.op);
    const Handle input = Tensor(kInput, InputShape(window_));
    const Handle weight = Tensor(kWeight, WeightShape(window_));
    const Handle output = Tensor(kOutput, OutputShape(window_));
    const Handle geometry = Geometry();
    return descriptors_.New(kind.type)
        .Link(kind.input, input)
        .Link(kind.weight, weight)
        .Link(kind.output, output)
        .Link(kind.geometry, geometry)
        .Set(kind.alpha, CUDNN_TYPE_FLOAT, 1.0F)
        .Set(kind.beta, CUDNN_TYPE_FLOAT, 0.0F)
        .Finalize();
  }

 private:
  Handle Tensor(int64_t id, const Shape& shape) {
    constexpr int64_t kByteAlignment = 16;
    const Shape strides =
        Strided::InOrder(shape, window_.channels_last ? kChannelsLast : Sequence(4)).strides;
    return descriptors_.New(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
        .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
             problem_.precision == Precision::kBf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT)
        .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, shape)
        .Set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides)
        .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
        .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kByteAlignment)
        .Finalize();
  }

  Handle Geometry() {
    const auto both = [&](int64_t Axis::*field) {
      return Shape{window_.rows.*field, window_.columns.*field};
    };
    return descriptors_.New(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
        .Set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
        .Set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION)
        .Set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
        .Set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, both(&Axis::pad_before))
        .Set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, both(&Axis::pad_after))
        .Set(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, both(&Axis::dilation))
        .Set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, both(&Axis::stride))
        .Finalize();
  }

  Descriptors& descriptors_;
  const ConvProblem& problem_;
  const Window& window_;
};

}  // namespace

std::string ConvProblem::Description() const {
  constexpr const char* kPrecisions[] = {"fp32", "tf32", "bf16"};
  const auto both = [&](int64_t Axis::*field) {
    return absl::StrCat(window.rows.*field, "x", window.columns.*field);
  };
  return absl::Substitute(
      "$0 of $1 by $2, stride $3, padding $4+$5, dilation $6, $7, $8",
      op == Op::kConv                ? "convolution"
      : op == Op::kConvInputGradient ? "data gradient"
                                     : "weight gradient",
      absl::StrJoin(InputShape(window), "x"), absl::StrJoin(WeightShape(window), "x"),
      both(&Axis::stride), both(&Axis::pad_before), both(&Axis::pad_after), both(&Axis::dilation),
      window.channels_last ? "NHWC" : "NCHW", kPrecisions[static_cast<int>(precision)]);
}

bool IsPlainGemm(const Window& window) {
  const auto is_pointwise = [](const Axis& axis) {
    return axis.kernel == 1 && axis.stride == 1 && axis.padded() == axis.in && axis.pad_before == 0;
  };
  return window.channels_last && window.groups == 1 && is_pointwise(window.rows) &&
         is_pointwise(window.columns) && window.in_channels % 8 == 0 &&
         window.out_channels % 8 == 0;
}

absl::StatusOr<const CudnnPlan*> PlanConv(CudnnPlanner& planner, const ConvProblem& problem) {
  // Many engines work on copies of the tensors, in another layout or padded.
  const Window& window = problem.window;
  const int64_t values =
      Volume(InputShape(window)) + window.weights() + Volume(OutputShape(window));
  return planner.Plan({problem.Description(), problem.precision != Precision::kFp32,
                       2 * values * int64_t{sizeof(float)}, [&](Descriptors& descriptors) {
                         return std::vector{ConvGraph(descriptors, problem).Operation()};
                       }});
}

absl::Status RunConv(const CudnnPlan& plan, cudnnHandle_t handle, void* input, void* weight,
                     void* output, void* workspace) {
  return plan.Run(handle, {{kInput, input}, {kWeight, weight}, {kOutput, output}}, workspace);
}

}  // namespace ddp::engine::cuda
