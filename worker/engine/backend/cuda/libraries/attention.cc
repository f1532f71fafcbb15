#include "worker/engine/backend/cuda/libraries/attention.h"

#include <algorithm>

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

namespace ddp::engine::cuda {
namespace {

using Handle = Descriptors::Handle;

// The problem's tensors are numbered from kFirstTensor, in its order.
enum TensorId : int64_t {
  kStatistics = 1,
  kRowSums,  // Of dy * y.
  kSeed,
  kOffset,
  kScale,
  kHidden,
  kBoost,  // 1 / kKeep.
  kKeep,
  kFirstTensor,
  kFirstVirtual = 100
};

constexpr int64_t kBfloat16Bytes = 2;

Strided Transposed(const Strided& view) { return view.Permuted({0, 1, 3, 2}); }

Strided OneForEachRow(const Shape& shape) {
  return Strided::Contiguous({shape[0], shape[1], shape[2], 1});
}

// A view may have any stride along an axis of size 1, but cuDNN checks those too.
Strided WithPlainStrides(Strided view) {
  if (view.shape[1] == 1) view.strides[1] = view.shape[3];
  if (view.shape[0] == 1)
    view.strides[0] = std::max(view.shape[1] * view.strides[1], view.shape[2] * view.strides[2]);
  return view;
}

// A deterministic backward pass may keep the gradient of one layer's scores, in whole tiles. With
// grouped heads, it also keeps each head's own gradient of the keys and the values.
int64_t ExtraWorkspace(const AttentionProblem& problem) {
  constexpr int64_t kTile = 128;
  const Shape& q = problem.tensors[0].shape;
  const Shape& k = problem.tensors[1].shape;
  return q[0] * q[1] * (RoundUp(q[2], kTile) + (q[1] == k[1] ? 0 : 2 * k[3])) *
         RoundUp(k[2], kTile) * int64_t{sizeof(float)};
}

// cuDNN knows attention by the exact form of these graphs: an equal formula finds no engine.
class AttentionGraph {
 public:
  AttentionGraph(Descriptors& descriptors, const AttentionProblem& problem)
      : descriptors_(descriptors), problem_(problem) {}

  std::vector<Handle> Forward() {
    enum { kQ, kK, kV, kY };
    const Tensor q = Stored(kQ);
    const Tensor scores =
        Masked(Biased(Apply(CUDNN_POINTWISE_MUL, Gemm(q, Stored(kK, true)), Number(kScale))));
    const Tensor largest = Reduce(CUDNN_REDUCE_TENSOR_MAX, scores);
    const Tensor powers = Apply(CUDNN_POINTWISE_EXP, Apply(CUDNN_POINTWISE_SUB, scores, largest));
    const Tensor sum = Reduce(CUDNN_REDUCE_TENSOR_ADD, powers);
    const Tensor logarithm = Apply(CUDNN_POINTWISE_LOG, sum);
    Pointwise(CUDNN_POINTWISE_ADD, {largest, logarithm}, Make(kStatistics, sum.view));
    const Tensor shares = Virtual(powers.view, CUDNN_DATA_BFLOAT16);
    if (drops()) {
      const Tensor all = Apply(CUDNN_POINTWISE_DIV, powers, sum);
      Pointwise(CUDNN_POINTWISE_MUL, {Apply(CUDNN_POINTWISE_MUL, all, Draw()), Number(kBoost)},
                shares);
    } else {
      Pointwise(CUDNN_POINTWISE_DIV, {powers, sum}, shares);
    }
    Gemm(shares, Stored(kV), Stored(kY));
    return operations_;
  }

  // Writing dq straight from its product asks for the deterministic kernels. The others add it up
  // with atomics, in a float32 tensor that the graph would have to name.
  std::vector<Handle> Backward() {
    enum { kQ, kK, kV, kY, kDy, kDq, kDk, kDv };
    const Tensor q = Stored(kQ);
    const Tensor k = Stored(kK, true);
    const Tensor dy = Stored(kDy);
    const Tensor scale = Number(kScale);
    const Tensor kept = drops() ? Draw() : Tensor();
    const Tensor boost = drops() ? Number(kBoost) : Tensor();
    const auto times = [&](const Tensor& x, const Tensor& factor) {
      return factor.handle == nullptr ? x : Apply(CUDNN_POINTWISE_MUL, x, factor);
    };
    const Tensor dots = Reduce(CUDNN_REDUCE_TENSOR_ADD, times(dy, Stored(kY)));
    const Tensor row_sums =
        Pointwise(CUDNN_POINTWISE_MUL, {dots, Number(kKeep)}, Make(kRowSums, dots.view));

    const Tensor scores = Biased(times(Gemm(q, k), scale));
    const Tensor shares =
        Apply(CUDNN_POINTWISE_EXP,
              Masked(Apply(CUDNN_POINTWISE_SUB, scores, Make(kStatistics, dots.view))));
    GemmOverGroups(Transpose(times(times(shares, kept), boost)), dy, Stored(kDv));

    const Tensor centered =
        Apply(CUDNN_POINTWISE_SUB, times(Gemm(dy, Stored(kV, true)), kept), row_sums);
    const Tensor dscores = times(times(times(centered, shares), boost), scale);
    GemmOverGroups(Transpose(dscores), q, Stored(kDk));
    Gemm(dscores, Transpose(k), Stored(kDq));
    return operations_;
  }

 private:
  struct Tensor {
    Handle handle = nullptr;
    Strided view;
  };

  bool drops() const { return problem_.options.keep < 1; }

  Tensor Make(int64_t id, const Strided& view, cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    constexpr int64_t kByteAlignment = 16;
    return {descriptors_.New(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
                .Set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
                .Set(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, view.shape)
                .Set(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, view.strides)
                .Set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
                .Set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kByteAlignment)
                .Set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, id >= kFirstVirtual)
                .Set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, id >= kScale && id <= kKeep)
                .Finalize(),
            view};
  }
  Tensor Number(TensorId id) { return Make(id, Strided::Contiguous({1, 1, 1, 1})); }
  Tensor Virtual(const Strided& view, cudnnDataType_t type = CUDNN_DATA_FLOAT) {
    return Make(next_virtual_++, view, type);
  }
  Tensor Stored(int index, bool transposed = false) {
    const Strided view = WithPlainStrides(problem_.tensors[index]);
    return Make(kFirstTensor + index, transposed ? Transposed(view) : view, CUDNN_DATA_BFLOAT16);
  }

  Tensor Gemm(const Tensor& a, const Tensor& b, const Tensor& c) {
    const Handle product =
        descriptors_.New(CUDNN_BACKEND_MATMUL_DESCRIPTOR)
            .Set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .Finalize();
    operations_.push_back(descriptors_.New(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
                              .Link(CUDNN_ATTR_OPERATION_MATMUL_DESC, product)
                              .Link(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.handle)
                              .Link(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.handle)
                              .Link(CUDNN_ATTR_OPERATION_MATMUL_CDESC, c.handle)
                              .Finalize());
    return c;
  }
  Tensor Gemm(const Tensor& a, const Tensor& b) {
    Shape shape = a.view.shape;
    shape.back() = b.view.shape.back();
    return Gemm(a, b, Virtual(Strided::Contiguous(shape)));
  }

  void GemmOverGroups(const Tensor& a, const Tensor& b, const Tensor& c) {
    const Shape each = With(c.view.shape, 1, a.view.shape[1]);
    if (each == c.view.shape) {
      Gemm(a, b, c);
    } else {
      Reduce(CUDNN_REDUCE_TENSOR_ADD,
             Gemm(a, b, Virtual(Strided::Contiguous(each), CUDNN_DATA_BFLOAT16)), c);
    }
  }

  // `axis` is CUDNN_POINTWISE_GEN_INDEX's.
  Tensor Pointwise(cudnnPointwiseMode_t mode, const std::vector<Tensor>& operands, const Tensor& y,
                   int64_t axis = -1) {
    constexpr cudnnBackendAttributeName_t kOperands[] = {CUDNN_ATTR_OPERATION_POINTWISE_XDESC,
                                                         CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                                                         CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    descriptors_.New(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
        .Set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
        .Set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE,
             mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : CUDNN_DATA_FLOAT);
    if (axis >= 0) descriptors_.Set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
    const Handle function = descriptors_.Finalize();
    descriptors_.New(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function)
        .Link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.handle);
    for (size_t i = 0; i < operands.size(); ++i)
      descriptors_.Link(kOperands[i], operands[i].handle);
    operations_.push_back(descriptors_.Finalize());
    return y;
  }
  template <typename... More>
  Tensor Apply(cudnnPointwiseMode_t mode, const Tensor& x, const More&... more) {
    return Pointwise(mode, {x, more...}, Virtual(Strided::Contiguous(x.view.shape)));
  }

  Tensor Reduce(cudnnReduceTensorOp_t how, const Tensor& x) {
    return Reduce(how, x, Virtual(OneForEachRow(x.view.shape)));
  }
  Tensor Reduce(cudnnReduceTensorOp_t how, const Tensor& x, const Tensor& y) {
    const Handle reduction =
        descriptors_.New(CUDNN_BACKEND_REDUCTION_DESCRIPTOR)
            .Set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, how)
            .Set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .Finalize();
    operations_.push_back(descriptors_.New(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_DESC, reduction)
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.handle)
                              .Link(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y.handle)
                              .Finalize());
    return y;
  }

  // A reshape that swaps the strides with the sizes.
  Tensor Transpose(const Tensor& x) {
    Tensor y = Virtual(Transposed(x.view), CUDNN_DATA_BFLOAT16);
    operations_.push_back(descriptors_.New(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
                              .Link(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.handle)
                              .Link(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y.handle)
                              .Finalize());
    return y;
  }

  // 1 for each share that dropout keeps. Both passes get the same from one seed.
  Tensor Draw() {
    const Strided one = Strided::Contiguous({1, 1, 1, 1});
    const Tensor seed = Make(kSeed, one, CUDNN_DATA_INT64);
    const Tensor offset = Make(kOffset, one, CUDNN_DATA_INT64);
    Tensor kept = Virtual(
        Strided::Contiguous(With(problem_.tensors[0].shape, 3, problem_.tensors[1].shape[2])));
    const Handle generator = descriptors_.New(CUDNN_BACKEND_RNG_DESCRIPTOR)
                                 .Set(CUDNN_ATTR_RNG_DISTRIBUTION, CUDNN_TYPE_RNG_DISTRIBUTION,
                                      CUDNN_RNG_DISTRIBUTION_BERNOULLI)
                                 .Set(CUDNN_ATTR_RNG_BERNOULLI_DIST_PROBABILITY, CUDNN_TYPE_DOUBLE,
                                      double{problem_.options.keep})
                                 .Finalize();
    operations_.push_back(descriptors_.New(CUDNN_BACKEND_OPERATION_RNG_DESCRIPTOR)
                              .Link(CUDNN_ATTR_OPERATION_RNG_DESC, generator)
                              .Link(CUDNN_ATTR_OPERATION_RNG_SEED, seed.handle)
                              .Link(CUDNN_ATTR_OPERATION_RNG_OFFSET_DESC, offset.handle)
                              .Link(CUDNN_ATTR_OPERATION_RNG_YDESC, kept.handle)
                              .Finalize());
    return kept;
  }

  Tensor Biased(const Tensor& scores) {
    if (!problem_.has_bias) return scores;
    const int64_t id = kFirstTensor + std::ssize(problem_.tensors) - 1;
    return Apply(CUDNN_POINTWISE_ADD, scores,
                 Make(id, problem_.tensors.back(), CUDNN_DATA_BFLOAT16));
  }

  Tensor Masked(const Tensor& scores) {
    if (!problem_.options.causal) return scores;
    const auto index = [&](int64_t axis) {
      return Pointwise(CUDNN_POINTWISE_GEN_INDEX, {scores}, Virtual(scores.view, CUDNN_DATA_INT32),
                       axis);
    };
    const Tensor row = index(2);
    const Tensor column = index(3);
    const Tensor seen =
        Pointwise(CUDNN_POINTWISE_CMP_GE, {row, column}, Virtual(scores.view, CUDNN_DATA_BOOLEAN));
    return Apply(CUDNN_POINTWISE_BINARY_SELECT, scores, Number(kHidden), seen);
  }

  Descriptors& descriptors_;
  const AttentionProblem& problem_;
  std::vector<Handle> operations_;
  int64_t next_virtual_ = kFirstVirtual;
};

}  // namespace

AttentionProblem AttentionProblem::Of(const Node& node) {
  AttentionProblem problem = {node.op, node.views, node.attention};
  const int64_t operands = node.op == Op::kAttention ? 3 : 5;
  problem.has_bias = std::ssize(node.views) > operands;
  problem.tensors.insert(problem.tensors.begin() + operands, node.targets.begin(),
                         node.targets.end());
  return problem;
}

std::string AttentionProblem::Description() const {
  std::string text = absl::StrCat(options.causal ? "causal " : "", "attention",
                                  op == Op::kAttention ? "" : " gradient");
  if (options.keep < 1) absl::StrAppendFormat(&text, ", keeping %.9g", options.keep);
  for (const Strided& view : tensors)
    absl::StrAppend(&text, ", ", absl::StrJoin(view.shape, "x"), " by ",
                    absl::StrJoin(view.strides, ":"));
  return text;
}

// Older versions need a padding mask for most lengths. Later GPUs need an engine and its knobs to
// be named, which the heuristics do not do.
FusedAttention FusedAttentionOn(int major) {
  constexpr size_t kOldestCudnn = 91900;
  const bool deterministic = cudnnGetVersion() >= kOldestCudnn && (major == 8 || major == 9);
  return deterministic ? FusedAttention::kCudnn : FusedAttention::kNone;
}

absl::StatusOr<CudnnAttention> CudnnAttention::Plan(CudnnPlanner& planner,
                                                    AttentionProblem problem) {
  constexpr int64_t kWorkspaceAlignment = 256;
  const bool forward = problem.op == Op::kAttention;
  const auto operations = [&](Descriptors& descriptors) {
    AttentionGraph graph(descriptors, problem);
    return forward ? graph.Forward() : graph.Backward();
  };
  CudnnAttention attention;
  DDP_ASSIGN_OR_RETURN(attention.plan_, planner.Plan({problem.Description(), true,
                                                      ExtraWorkspace(problem), operations}));
  const int64_t rows = forward ? 0 : OneForEachRow(problem.tensors[0].shape).size();
  attention.row_sums_bytes_ = RoundUp(rows * int64_t{sizeof(float)}, kWorkspaceAlignment);
  attention.problem_ = std::move(problem);
  return attention;
}

absl::Status CudnnAttention::Run(cudnnHandle_t handle, const std::vector<void*>& tensors,
                                 float* statistics, uint64_t* seed, void* workspace) const {
  // cuDNN reads these on the host, during the call.
  float scale = problem_.options.scale;
  float hidden = -std::numeric_limits<float>::infinity();
  float keep = problem_.options.keep;
  float boost = 1 / keep;
  std::map<int64_t, void*> pointers = {{kStatistics, statistics}, {kScale, &scale}};
  if (problem_.options.causal) pointers[kHidden] = &hidden;
  if (problem_.op == Op::kAttentionGradient)
    pointers.insert({{kRowSums, workspace}, {kKeep, &keep}});
  if (keep < 1) pointers.insert({{kSeed, seed}, {kOffset, seed + 2}, {kBoost, &boost}});
  for (int64_t i = 0; i < std::ssize(tensors); ++i) {
    pointers[kFirstTensor + i] =
        static_cast<char*>(tensors[i]) + problem_.tensors[i].offset * kBfloat16Bytes;
  }
  return plan_->Run(handle, pointers, static_cast<char*>(workspace) + row_sums_bytes_);
}

}  // namespace ddp::engine::cuda
