// The library's one export, and what it can tell about the machine.

#include <cstdlib>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <cuda.h>

#include "worker/engine/backend/cuda/cuda_device.h"
#include "worker/engine/backend/cuda/dry_run.h"
#include "worker/engine/backend/cuda/errors.h"
#include "worker/engine/backend/cuda/libraries/attention.h"
#include "worker/engine/backend/cuda/nccl/nccl_test.h"
#include "worker/engine/backend/cuda_plugin.h"

namespace ddp::engine::cuda {
namespace {

constexpr int kOldestArchitecture = 8;

std::string CudaVersion(int number) { return absl::StrCat(number / 1000, ".", number % 1000 / 10); }

std::string LibraryVersion(size_t number) {
  return absl::StrCat(number / 10000, ".", number / 100 % 100, ".", number % 100);
}

// Only the driver's call is documented to tell MIG instances of one GPU apart.
absl::StatusOr<std::string> UuidOf(int index, const cudaDeviceProp& properties) {
  constexpr unsigned kSinceMigUuids = 11040;
  void* get_device = nullptr;
  void* get_uuid = nullptr;
  DDP_CUDA(cudaGetDriverEntryPointByVersion("cuDeviceGet", &get_device, kSinceMigUuids,
                                            cudaEnableDefault, nullptr));
  DDP_CUDA(cudaGetDriverEntryPointByVersion("cuDeviceGetUuid", &get_uuid, kSinceMigUuids,
                                            cudaEnableDefault, nullptr));
  CUdevice device = 0;
  CUuuid uuid = {};
  if (get_device == nullptr || get_uuid == nullptr ||
      reinterpret_cast<CUresult (*)(CUdevice*, int)>(get_device)(&device, index) != CUDA_SUCCESS ||
      reinterpret_cast<CUresult (*)(CUuuid*, CUdevice)>(get_uuid)(&uuid, device) != CUDA_SUCCESS) {
    uuid = properties.uuid;
  }
  std::string text = absl::BytesToHexString({uuid.bytes, sizeof uuid.bytes});
  for (const int dash : {20, 16, 12, 8}) text.insert(dash, 1, '-');
  return (absl::StrContains(properties.name, "MIG") ? "MIG-" : "GPU-") + text;
}

absl::Status ListGpus(int driver, std::vector<GpuInfo>& gpus) {
  if (driver == 0)
    return BadInput("no NVIDIA driver is loaded. Install one, and check it with nvidia-smi");
  if (driver / 1000 < CUDART_VERSION / 1000) {
    return BadInput("the NVIDIA driver supports CUDA ", CudaVersion(driver),
                    ", but this build needs CUDA ", CUDART_VERSION / 1000,
                    ". Update the driver, or build with an older toolkit");
  }
  int count = 0;
  const cudaError_t counted = cudaGetDeviceCount(&count);
  if (counted == cudaErrorNoDevice) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    return visible == nullptr
               ? BadInput("the NVIDIA driver sees no GPU. In a container, pass one in")
               : BadInput("CUDA_VISIBLE_DEVICES=", visible, " leaves no GPU");
  }
  DDP_RETURN_IF_ERROR(ToStatus(counted, "cudaGetDeviceCount"));
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties = {};
    DDP_CUDA(cudaGetDeviceProperties(&properties, index));
    DDP_ASSIGN_OR_RETURN(const std::string uuid, UuidOf(index, properties));
    gpus.push_back({uuid, properties.name, static_cast<int64_t>(properties.totalGlobalMem)});
    if (properties.major < kOldestArchitecture) {
      gpus.back().problem =
          absl::StrCat(properties.name, " has compute capability ", properties.major, ".",
                       properties.minor, "; the oldest supported is ", kOldestArchitecture, ".0");
    }
  }
  return absl::OkStatus();
}

CudaInventory TakeInventory() {
  int driver = 0;
  int nccl = 0;
  cudaDriverGetVersion(&driver);
  ncclGetVersion(&nccl);
  CudaInventory inventory = {.driver = driver == 0 ? "" : CudaVersion(driver),
                             .toolkit = CudaVersion(CUDART_VERSION),
                             .cudnn = LibraryVersion(cudnnGetVersion()),
                             .cublas = LibraryVersion(cublasLtGetVersion()),
                             .nccl = LibraryVersion(nccl)};
  inventory.problem = std::string(ListGpus(driver, inventory.gpus).message());
  return inventory;
}

absl::StatusOr<std::unique_ptr<Device>> Open(int index) {
  const CudaInventory inventory = TakeInventory();
  if (!inventory.problem.empty()) return BadInput(inventory.problem, ".");
  if (index >= std::ssize(inventory.gpus)) return BadInput("there is no cuda:", index, ".");
  if (!inventory.gpus[index].problem.empty()) return BadInput(inventory.gpus[index].problem, ".");
  cudaDeviceProp properties = {};
  DDP_CUDA(cudaGetDeviceProperties(&properties, index));
  int nvrtc[2] = {};
  DDP_CUDA(nvrtcVersion(&nvrtc[0], &nvrtc[1]));
  // cuBLAS repeats its results only for one number of multiprocessors.
  std::string fingerprint = absl::StrCat(
      "cuda, ", properties.name, ", sm_", properties.major, properties.minor, " x ",
      properties.multiProcessorCount, ", CUDA ", inventory.toolkit, ", cuDNN ", inventory.cudnn,
      ", cuBLASLt ", inventory.cublas, ", NVRTC ", nvrtc[0], ".", nvrtc[1], ", " DDP_NUMERICS);
  if (const char* forced = std::getenv("NVIDIA_TF32_OVERRIDE"))
    absl::StrAppend(&fingerprint, ", TF32 override ", forced);
  return OpenCudaDevice(index, 10 * properties.major + properties.minor,
                        {.kind = "cuda",
                         .description = properties.name,
                         .fingerprint = fingerprint,
                         .fused_attention = FusedAttentionOn(properties.major)});
}

absl::StatusOr<GpuPlan> Plan(const std::string& gpu, const GraphsFor& graphs) {
  DDP_ASSIGN_OR_RETURN(GpuPlan plan, DryRun(gpu, graphs));
  plan.cudnn = LibraryVersion(cudnnGetVersion());
  return plan;
}

}  // namespace
}  // namespace ddp::engine::cuda

extern "C" [[gnu::visibility("default")]] const ddp::engine::CudaPlugin ddp_cuda_plugin = {
    ddp::engine::kCudaPluginVersion, ddp::engine::cuda::TakeInventory, ddp::engine::cuda::Open,
    ddp::engine::cuda::TestNccl, ddp::engine::cuda::Plan};
