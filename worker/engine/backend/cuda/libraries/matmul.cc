#include "worker/engine/backend/cuda/libraries/matmul.h"

namespace ddp::engine::cuda {
namespace {

constexpr uint64_t kLargestWorkspace = uint64_t{32} << 20;
constexpr uint32_t kOperandAlignment = 128;  // Of weights in bfloat16.

cublasLtEpilogue_t EpilogueOf(const MatmulProblem& problem) {
  if (problem.bias) return problem.relu ? CUBLASLT_EPILOGUE_RELU_BIAS : CUBLASLT_EPILOGUE_BIAS;
  return problem.relu ? CUBLASLT_EPILOGUE_RELU : CUBLASLT_EPILOGUE_DEFAULT;
}

}  // namespace

template <typename T>
absl::Status Matmul::Set(cublasLtMatmulDescAttributes_t attribute, const T& value) const {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the bias attribute is a pointer.
  DDP_CUDA(cublasLtMatmulDescSetAttribute(parts_->operation.get(), attribute, &value, sizeof(T)));
  return absl::OkStatus();
}

// cuBLASLt is column-major, where our matrices read as their transposes. So it computes
// out' = right' times left', and its bias, one a row of out', is one a column of ours.
absl::Status Matmul::Describe(const MatmulProblem& problem) {
  const cublasComputeType_t compute =
      problem.precision == Precision::kTf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  DDP_CUDA(cublasLtMatmulDescCreate(Into(parts_->operation), compute, CUDA_R_32F));
  DDP_RETURN_IF_ERROR(
      Set(CUBLASLT_MATMUL_DESC_TRANSA, problem.right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  DDP_RETURN_IF_ERROR(
      Set(CUBLASLT_MATMUL_DESC_TRANSB, problem.left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N));
  DDP_RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_EPILOGUE, EpilogueOf(problem)));
  // The heuristic reads only the alignment of this pointer. Run sets the real one.
  if (problem.bias)
    DDP_RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, uintptr_t{kOperandAlignment}));

  const auto lay_out = [&](Layout& layout, cudaDataType type, int64_t rows, int64_t columns,
                           bool transposed, int64_t pitch) -> absl::Status {
    if (transposed) std::swap(rows, columns);
    DDP_CUDA(cublasLtMatrixLayoutCreate(Into(layout), type, rows, columns, std::max(rows, pitch)));
    if (problem.batch == 1) return absl::OkStatus();
    const auto count = static_cast<int32_t>(problem.batch);
    const int64_t stride = rows * columns;
    DDP_CUDA(cublasLtMatrixLayoutSetAttribute(layout.get(), CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                              &count, sizeof count));
    DDP_CUDA(cublasLtMatrixLayoutSetAttribute(
        layout.get(), CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride));
    return absl::OkStatus();
  };
  const cudaDataType operands = problem.precision == Precision::kBf16 ? CUDA_R_16BF : CUDA_R_32F;
  DDP_RETURN_IF_ERROR(lay_out(parts_->a, operands, problem.columns, problem.depth,
                              problem.right_transposed, problem.right_pitch));
  DDP_RETURN_IF_ERROR(lay_out(parts_->b, operands, problem.depth, problem.rows,
                              problem.left_transposed, problem.left_pitch));
  DDP_RETURN_IF_ERROR(lay_out(parts_->d, problem.narrow_out ? CUDA_R_16BF : CUDA_R_32F,
                              problem.columns, problem.rows, false, problem.out_pitch));
  return absl::OkStatus();
}

absl::StatusOr<Matmul> Matmul::Plan(cublasLtHandle_t handle, const MatmulProblem& problem) {
  Matmul matmul;
  matmul.handle_ = handle;
  DDP_RETURN_IF_ERROR(matmul.Describe(problem));

  Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference;
  DDP_CUDA(cublasLtMatmulPreferenceCreate(Into(preference)));
  DDP_CUDA(cublasLtMatmulPreferenceSetAttribute(preference.get(),
                                                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                                &kLargestWorkspace, sizeof kLargestWorkspace));
  // A split sum must be finished in a separate pass, in float32.
  const uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  DDP_CUDA(cublasLtMatmulPreferenceSetAttribute(
      preference.get(), CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &schemes, sizeof schemes));
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES}) {
    DDP_CUDA(cublasLtMatmulPreferenceSetAttribute(preference.get(), operand, &kOperandAlignment,
                                                  sizeof kOperandAlignment));
  }
  const Parts& parts = *matmul.parts_;
  int found = 0;
  DDP_CUDA(cublasLtMatmulAlgoGetHeuristic(handle, parts.operation.get(), parts.a.get(),
                                          parts.b.get(), parts.d.get(), parts.d.get(),
                                          preference.get(), 1, &matmul.choice_, &found));
  if (found == 0)
    return absl::UnimplementedError("cuBLASLt has no algorithm for it at this precision.");
  return matmul;
}

absl::Status Matmul::Run(cudaStream_t stream, const void* left, const void* right, const void* bias,
                         void* out, void* workspace) const {
  if (bias != nullptr) DDP_RETURN_IF_ERROR(Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias));
  const float one = 1;
  const float zero = 0;
  DDP_CUDA(cublasLtMatmul(handle_, parts_->operation.get(), &one, right, parts_->a.get(), left,
                          parts_->b.get(), &zero, out, parts_->d.get(), out, parts_->d.get(),
                          &choice_.algo, workspace, choice_.workspaceSize, stream));
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
