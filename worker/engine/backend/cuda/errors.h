#pragma once

#include <nvrtc.h>

#include <cublasLt.h>
#include <cuda_runtime_api.h>
#include <cudnn.h>
#include <nccl.h>

#include "common/base/status.h"

// Returns from the calling function if a call into an NVIDIA library fails.
#define DDP_CUDA(call) DDP_RETURN_IF_ERROR(::ddp::engine::cuda::ToStatus((call), #call))

namespace ddp::engine::cuda {

absl::Status ToStatus(cudaError_t result, absl::string_view call);
absl::Status ToStatus(cudnnStatus_t result, absl::string_view call);
absl::Status ToStatus(cublasStatus_t result, absl::string_view call);
absl::Status ToStatus(nvrtcResult result, absl::string_view call);
// ncclInProgress is no error.
absl::Status ToStatus(ncclResult_t result, absl::string_view call);

}  // namespace ddp::engine::cuda
