#include "worker/engine/backend/open_device.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "common/base/text.h"
#include "common/os/files.h"
#include "worker/engine/backend/cpu/cpu_device.h"

namespace ddp::engine {
namespace {

const char* ChosenCudaLibrary() { return std::getenv("DDP_CUDA_LIBRARY"); }

std::string CudaLibraryPath() {
  return ChosenCudaLibrary() != nullptr ? ChosenCudaLibrary()
                                        : BesideProgram("../lib/libddp_cuda.so");
}

absl::StatusOr<const CudaPlugin*> LoadPlugin() {
  const std::string path = CudaLibraryPath();
  if (access(path.c_str(), F_OK) != 0) {
    return BadInput(path,
                    " is missing. Install the CUDA toolkit, cuDNN 9 and NCCL, and build again");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr)
    return BadInput(dlerror(), ". Install that library, or add its folder to LD_LIBRARY_PATH");
  const auto* plugin = static_cast<const CudaPlugin*>(dlsym(library, "ddp_cuda_plugin"));
  if (plugin == nullptr || plugin->version != std::string(kCudaPluginVersion)) {
    return BadInput(path, " does not belong to version ", kCudaPluginVersion,
                    ". Install both again");
  }
  return plugin;
}

// NVIDIA's libraries are slow to load, and run nothing without the driver.
absl::StatusOr<const CudaPlugin*> LoadCuda() {
  if (ChosenCudaLibrary() == nullptr && dlopen("libcuda.so.1", RTLD_LAZY) == nullptr)
    return BadInput("no NVIDIA driver is installed (libcuda.so.1 is missing)");
  return LoadPlugin();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(const std::string& name) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(name, ':');
  int number = -1;
  if (!absl::SimpleAtoi(parts.second, &number)) number = -1;
  if (parts.first == "cpu" && number > 0) return OpenCpuDevice(number);
  if (parts.first != "cuda" || number < 0)
    return BadInput(Quoted(name), " is neither cpu:THREADS nor cuda:INDEX.");
  DDP_ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadCuda());
  return plugin->open(number);
}

absl::StatusOr<std::string> TestNccl(const std::string& name) {
  absl::string_view number = name;
  int index = 0;
  if (!absl::ConsumePrefix(&number, "cuda:") || !absl::SimpleAtoi(number, &index))
    return BadInput("NCCL runs only on GPUs. Name one, such as cuda:0.");
  DDP_ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadCuda());
  return plugin->test_nccl(index);
}

absl::StatusOr<GpuPlan> PlanForGpu(const std::string& gpu, const GraphsFor& graphs) {
  DDP_ASSIGN_OR_RETURN(const CudaPlugin* plugin, LoadPlugin());
  return plugin->plan(gpu, graphs);
}

v1::GpuInventory TakeGpuInventory() {
  const absl::StatusOr<const CudaPlugin*> plugin = LoadCuda();
  const CudaInventory found =
      plugin.ok() ? (*plugin)->take_inventory()
                  : CudaInventory{.problem = std::string(plugin.status().message())};
  v1::GpuInventory inventory;
  inventory.set_driver(found.driver);
  inventory.set_toolkit(found.toolkit);
  inventory.set_cudnn(found.cudnn);
  inventory.set_cublas(found.cublas);
  inventory.set_nccl(found.nccl);
  inventory.set_problem(Printable(found.problem));
  for (const GpuInfo& info : found.gpus) {
    v1::Gpu& gpu = *inventory.add_gpus();
    gpu.set_index(inventory.gpus_size() - 1);
    gpu.set_uuid(info.uuid);
    gpu.set_name(Printable(info.name));
    gpu.set_memory_bytes(info.memory_bytes);
    gpu.set_problem(Printable(info.problem));
  }
  return inventory;
}

}  // namespace ddp::engine
