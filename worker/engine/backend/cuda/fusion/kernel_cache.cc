#include "worker/engine/backend/cuda/fusion/kernel_cache.h"

#include <algorithm>
#include <future>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>

#include "common/os/cores.h"

namespace ddp::engine::cuda {

// The build embeds these files.
extern const char* const kFunctionHeader;
extern const char* const kPacksHeader;

namespace {

// A kernel that the cubin's earlier warnings name gets all the registers that one block may have.
absl::Status CompileOnce(Cubin& cubin, int architecture) {
  std::string source = kFusionPreamble;
  for (const FusedKernel* kernel : cubin.kernels) {
    absl::StrAppend(&source, "extern \"C\" __global__ void __launch_bounds__(", kernel->threads,
                    absl::StrContains(cubin.warnings, kernel->name) ? ", 1) " : ") ", kernel->name,
                    kernel->source);
  }
  // NVRTC knows the mathematical functions, and has no standard headers.
  const char* names[] = {"function.h", "packs.cuh", "math.h", "cstdint"};
  const char* headers[] = {kFunctionHeader, kPacksHeader, "",
                           "using uint8_t = unsigned char; using uint32_t = unsigned;"};
  nvrtcProgram program = nullptr;
  DDP_CUDA(
      nvrtcCreateProgram(&program, source.c_str(), "fusions.cu", std::size(names), headers, names));
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  const std::string target = absl::StrCat("--gpu-architecture=sm_", architecture);
  // Fused multiply-adds would make the bits depend on which nodes share a kernel.
  const char* options[] = {target.c_str(), "--std=c++17", "--fmad=false", "--diag-suppress=177",
                           "--ptxas-options=--warn-on-spills"};
  const nvrtcResult compiled = nvrtcCompileProgram(program, std::size(options), options);
  size_t size = 0;
  DDP_CUDA(nvrtcGetProgramLogSize(program, &size));
  cubin.warnings.resize(size);
  DDP_CUDA(nvrtcGetProgramLog(program, cubin.warnings.data()));
  std::erase(cubin.warnings, '\0');
  if (compiled != NVRTC_SUCCESS)
    return absl::InternalError(absl::StrCat("NVRTC cannot compile for sm_", architecture, ": ",
                                            nvrtcGetErrorString(compiled), " ", cubin.warnings));
  DDP_CUDA(nvrtcGetCUBINSize(program, &size));
  cubin.code.resize(size);
  DDP_CUDA(nvrtcGetCUBIN(program, cubin.code.data()));
  return absl::OkStatus();
}

// Left to itself, ptxas sometimes spills a few registers to fit one more block on a multiprocessor.
absl::Status Compile(Cubin& cubin, int architecture) {
  DDP_RETURN_IF_ERROR(CompileOnce(cubin, architecture));
  return cubin.warnings.empty() ? absl::OkStatus() : CompileOnce(cubin, architecture);
}

}  // namespace

absl::StatusOr<std::vector<Cubin>> CompileKernels(std::vector<const FusedKernel*> kernels,
                                                  int architecture) {
  constexpr int64_t kWorthAThread = 4;
  std::ranges::sort(kernels, {}, &FusedKernel::name);
  const auto same = [](const FusedKernel* a, const FusedKernel* b) { return a->name == b->name; };
  kernels.erase(std::unique(kernels.begin(), kernels.end(), same), kernels.end());
  std::vector<Cubin> cubins(
      std::min<int64_t>(UsableCores(), DivideUp(std::ssize(kernels), kWorthAThread)));
  for (size_t i = 0; i < kernels.size(); ++i)
    cubins[i % cubins.size()].kernels.push_back(kernels[i]);
  std::vector<std::future<absl::Status>> compilations;
  compilations.reserve(cubins.size());
  for (Cubin& cubin : cubins)
    compilations.push_back(std::async(std::launch::async, Compile, std::ref(cubin), architecture));
  for (std::future<absl::Status>& compilation : compilations)
    DDP_RETURN_IF_ERROR(compilation.get());
  return cubins;
}

absl::Status KernelCache::Load(std::span<const std::shared_ptr<FusedKernel>> kernels) {
  std::vector<const FusedKernel*> missing;
  for (const auto& kernel : kernels) {
    if (!functions_.contains(kernel->name)) missing.push_back(kernel.get());
  }
  DDP_ASSIGN_OR_RETURN(const std::vector<Cubin> cubins, CompileKernels(missing, architecture_));
  for (const Cubin& cubin : cubins) {
    auto& library = libraries_.emplace_back();
    DDP_CUDA(cudaLibraryLoadData(Into(library), cubin.code.data(), nullptr, nullptr, 0, nullptr,
                                 nullptr, 0));
    for (const FusedKernel* kernel : cubin.kernels) {
      cudaKernel_t function = nullptr;
      DDP_CUDA(cudaLibraryGetKernel(&function, library.get(), kernel->name.c_str()));
      functions_[kernel->name] = function;
    }
  }
  for (const auto& kernel : kernels) kernel->function = functions_.at(kernel->name);
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
