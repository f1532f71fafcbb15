#include "common/job/gpu_probe.h"

#include "common/base/text.h"

namespace ddp {

std::string TrainerPath() { return BesideProgram("ddp-trainer"); }

absl::StatusOr<v1::Device> DescribeDevice(const std::string& device, int ruleset) {
  return AskTrainer<v1::Device>({"describe", device}, "", ruleset);
}

v1::GpuInventory ProbeGpus() {
  const auto answer = AskTrainer<v1::GpuInventory>({"gpus"});
  if (answer.ok()) return *answer;
  v1::GpuInventory nothing;
  nothing.set_problem(Printable(answer.status().message()));
  return nothing;
}

absl::StatusOr<std::vector<v1::Gpu>> UsableGpus() {
  const v1::GpuInventory inventory = ProbeGpus();
  std::vector<v1::Gpu> usable;
  for (const v1::Gpu& gpu : inventory.gpus()) {
    if (gpu.problem().empty()) usable.push_back(gpu);
  }
  if (!usable.empty()) return usable;
  return absl::NotFoundError(inventory.gpus().empty() ? inventory.problem()
                                                      : inventory.gpus(0).problem());
}

}  // namespace ddp
