#include "worker/daemon/device_claim.h"

#include <cstdlib>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include "common/job/gpu_probe.h"
#include "common/os/cores.h"
#include "common/os/unix_socket.h"

namespace ddp {
namespace {

DeviceClaim Cpu(const WorkerOptions& options, absl::string_view why) {
  return {absl::StrCat("cpu:", options.threads > 0 ? options.threads : UsableCores()),
          std::string(why)};
}

bool Matches(const v1::Gpu& gpu, const std::string& choice) {
  return choice == "auto" || choice == "cuda" || choice == absl::StrCat("cuda:", gpu.index()) ||
         absl::StartsWithIgnoreCase(gpu.uuid(), choice);
}

absl::StatusOr<DeviceClaim> FirstFree(const std::vector<v1::Gpu>& gpus, const std::string& choice) {
  std::vector<std::string> taken;
  std::vector<std::string> all;
  for (const v1::Gpu& gpu : gpus) {
    const std::string name = absl::StrCat("cuda:", gpu.index());
    all.push_back(absl::StrCat(name, " (", gpu.uuid(), ")"));
    if (!Matches(gpu, choice)) continue;
    // The name is a lock that dies with this process.
    if (UniqueFd lock = ListenOnName("ddp-" + gpu.uuid()); lock.valid())
      return DeviceClaim{name, "", gpu.uuid(), std::move(lock)};
    taken.push_back(all.back());
  }
  if (taken.empty())
    return BadInput("no such GPU. The usable ones are ", absl::StrJoin(all, ", "), ".");
  return BadInput("another ddp-worker already owns ", absl::StrJoin(taken, ", "),
                  ". Run one worker a GPU.");
}

}  // namespace

absl::StatusOr<DeviceClaim> ClaimDevice(const WorkerOptions& options) {
  std::string choice = absl::AsciiStrToLower(options.device);
  if (!choice.empty() && absl::ascii_isdigit(choice[0])) choice.insert(0, "cuda:");
  if (choice.starts_with("cpu:")) {
    DDP_ASSIGN_OR_RETURN(const std::vector<int> cores, ParseCoreList(choice.substr(4)));
    DDP_RETURN_IF_ERROR(PinToCores(cores));
  }
  if (choice == "cpu" || choice.starts_with("cpu:"))
    return Cpu(options, "the worker was started with --device cpu");
  if (choice != "auto" && !choice.starts_with("cuda") && !choice.starts_with("gpu-") &&
      !choice.starts_with("mig-")) {
    return BadInput("not a device. Use auto, cuda:0, a UUID from nvidia-smi -L, cpu or cpu:0-3.");
  }
  // CUDA shows a process the MIG instance that this names, and otherwise only the first.
  if (choice.starts_with("mig-"))
    setenv("CUDA_VISIBLE_DEVICES", ("MIG-" + choice.substr(4)).c_str(), /*replace=*/0);
  const absl::StatusOr<std::vector<v1::Gpu>> gpus = UsableGpus();
  if (gpus.ok()) return FirstFree(*gpus, choice);
  if (choice == "auto") return Cpu(options, gpus.status().message());
  return gpus.status();
}

}  // namespace ddp
