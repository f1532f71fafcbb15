#include "worker/engine/backend/cuda/errors.h"

#include "worker/runtime/comm/membership.h"

namespace ddp::engine::cuda {
namespace {

absl::Status Failed(absl::string_view call, absl::string_view why) {
  return absl::InternalError(absl::StrCat(call.substr(0, call.find('(')), " failed: ", why));
}

}  // namespace

absl::Status ToStatus(cudaError_t result, absl::string_view call) {
  return result == cudaSuccess ? absl::OkStatus() : Failed(call, cudaGetErrorString(result));
}

absl::Status ToStatus(cudnnStatus_t result, absl::string_view call) {
  if (result == CUDNN_STATUS_SUCCESS) return absl::OkStatus();
  char detail[512] = {};
  cudnnGetLastErrorString(detail, sizeof detail);
  return Failed(call, absl::StrCat(cudnnGetErrorString(result), " ", detail));
}

absl::Status ToStatus(cublasStatus_t result, absl::string_view call) {
  return result == CUBLAS_STATUS_SUCCESS ? absl::OkStatus()
                                         : Failed(call, cublasLtGetStatusString(result));
}

absl::Status ToStatus(nvrtcResult result, absl::string_view call) {
  return result == NVRTC_SUCCESS ? absl::OkStatus() : Failed(call, nvrtcGetErrorString(result));
}

absl::Status ToStatus(ncclResult_t result, absl::string_view call) {
  if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
  const std::string why = absl::StrCat(ncclGetErrorString(result), " ", ncclGetLastError(nullptr));
  return result == ncclRemoteError || result == ncclSystemError ? runtime::PeerLost(why)
                                                                : Failed(call, why);
}

}  // namespace ddp::engine::cuda
