#pragma once

#include <memory>

#include "worker/engine/backend/cuda/handles.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine::cuda {

// out[rows][columns] = left[rows][depth] times right[depth][columns], all row-major.
struct MatmulProblem {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  bool left_transposed = false;
  bool right_transposed = false;
  Precision precision = Precision::kFp32;  // With kBf16, `left` and `right` are bfloat16.
  bool bias = false;                       // One a column.
  bool relu = false;
  int64_t batch = 1;        // Products whose matrices follow each other without gaps.
  bool narrow_out = false;  // The result and the bias are bfloat16.
  // From one stored row to the next, if there are gaps. Only without a batch.
  int64_t left_pitch = 0, right_pitch = 0, out_pitch = 0;
};

class Matmul {
 public:
  // Takes the heuristic's first algorithm within a fixed workspace.
  static absl::StatusOr<Matmul> Plan(cublasLtHandle_t handle, const MatmulProblem& problem);

  int64_t workspace_bytes() const { return static_cast<int64_t>(choice_.workspaceSize); }

  // The operands are aligned to 128 bytes, and the rest to 256.
  absl::Status Run(cudaStream_t stream, const void* left, const void* right, const void* bias,
                   void* out, void* workspace) const;

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Parts {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout a, b, d;
  };

  absl::Status Describe(const MatmulProblem& problem);

  template <typename T>
  absl::Status Set(cublasLtMatmulDescAttributes_t attribute, const T& value) const;

  cublasLtHandle_t handle_ = nullptr;
  std::shared_ptr<Parts> parts_ = std::make_shared<Parts>();
  cublasLtMatmulHeuristicResult_t choice_ = {};
};

}  // namespace ddp::engine::cuda
