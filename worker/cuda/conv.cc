#include "worker/cuda/conv.h"

#include "worker/graph/layers.h"

namespace ddp::cuda {
namespace {

using Handle = Descriptors::Handle;

enum TensorId : int64_t { kInput = 1, kWeight, kOutput, kBias, kFirstVirtual };

// The names under which each kind of convolution takes its parts.
struct Kind {
  cudnnBackendDescriptorType_t type;
  cudnnBackendAttributeName_t input, weight, output, geometry, alpha, beta;
};

Kind KindOf(Op op) {
#define DDP_KIND(TYPE, PREFIX, X, W, Y)                                                       \
  Kind {                                                                                      \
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

  std::vector<Handle> Operations() {
    const Kind kind = KindOf(problem_.op);
    const Handle input =
        Tensor(kInput, {window_.batch, window_.in_channels, window_.rows.in, window_.columns.in});
    // cuDNN infers the groups from the weight's and the input's channels.
    const Handle weight =
        Tensor(kWeight, {window_.out_channels, window_.in_channels / window_.groups,
                         window_.rows.kernel, window_.columns.kernel});
    const Handle geometry = Geometry();
    Handle result = Result(!problem_.bias && !problem_.relu);
    std::vector<Handle> operations = {descriptors_.New(kind.type)
                                          .Link(kind.input, input)
                                          .Link(kind.weight, weight)
                                          .Link(kind.output, result)
                                          .Link(kind.geometry, geometry)
                                          .Set(kind.alpha, CUDNN_TYPE_FLOAT, 1.0F)
                                          .Set(kind.beta, CUDNN_TYPE_FLOAT, 0.0F)
                                          .Finalize()};
    if (problem_.bias) {
      const Handle bias = Tensor(kBias, {1, window_.out_channels, 1, 1});
      const Handle sum = Result(!problem_.relu);
      operations.push_back(Pointwise(CUDNN_POINTWISE_ADD, result, bias, sum));
      result = sum;
    }
    if (problem_.relu)
      operations.push_back(Pointwise(CUDNN_POINTWISE_RELU_FWD, result, nullptr, Result(true)));
    return operations;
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
        .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, id >= kFirstVirtual)
        .Finalize();
  }

  // Only the last result is in memory.
  Handle Result(bool last) {
    return Tensor(last ? kOutput : next_virtual_++,
                  {window_.batch, window_.out_channels, window_.rows.out, window_.columns.out});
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

  Handle Pointwise(cudnnPointwiseMode_t mode, Handle x, Handle b, Handle y) {
    const Handle function =
        descriptors_.New(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
            .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .Finalize();
    descriptors_.New(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function)
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x)
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y);
    if (b != nullptr) descriptors_.Link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, b);
    return descriptors_.Finalize();
  }

  Descriptors& descriptors_;
  const ConvProblem& problem_;
  const Window& window_;
  int64_t next_virtual_ = kFirstVirtual;
};

}  // namespace

absl::StatusOr<CudnnConv> CudnnConv::Plan(cudnnHandle_t handle, const ConvProblem& problem) {
  CudnnConv conv;
  conv.descriptors_ = std::make_shared<Descriptors>();
  const std::vector<Handle> operations = ConvGraph(*conv.descriptors_, problem).Operations();
  DDP_ASSIGN_OR_RETURN(conv.plan_, ChooseEngine(*conv.descriptors_, handle, operations,
                                                problem.precision != Precision::kFp32));
  return conv;
}

absl::Status CudnnConv::Run(cudnnHandle_t handle, void* input, void* weight, void* bias,
                            void* output, void* workspace) const {
  std::vector<int64_t> ids = {kInput, kWeight, kOutput};
  std::vector<void*> pointers = {input, weight, output};
  if (bias != nullptr) {
    ids.push_back(kBias);
    pointers.push_back(bias);
  }
  Descriptors descriptors;
  const Handle pack = descriptors.New(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                          .Set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers)
                          .Set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, ids)
                          .Set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, workspace)
                          .Finalize();
  DDP_RETURN_IF_ERROR(descriptors.status());
  DDP_CUDA(cudnnBackendExecute(handle, plan_.plan, pack));
  return absl::OkStatus();
}

}  // namespace ddp::cuda
