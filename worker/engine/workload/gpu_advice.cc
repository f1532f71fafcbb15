#include "worker/engine/workload/gpu_advice.h"

#include <absl/strings/str_cat.h>

namespace ddp::engine {

std::vector<std::string> GpuAdvice(const StepSize& step) {
  // Below this many multiply-adds, a step waits for its launches whatever the settings.
  constexpr double kSmallStep = 1e10;
  if (step.uses_per_weight * static_cast<double>(step.weights * step.global_batch) < kSmallStep)
    return {};

  std::vector<std::string> advice;
  if (step.precision == Precision::kFp32) {
    advice.emplace_back(
        "precision is fp32, which leaves the GPU's tensor cores unused. Set precision to bf16, "
        "which is like PyTorch's autocast, or to tf32.");
  }
  // A micro-batch moves about 26 bytes a weight, to read it and to add its gradient. With so many
  // uses of each weight, that takes a fifth of an H100's time.
  const double enough = step.precision == Precision::kFp32   ? 300
                        : step.precision == Precision::kTf32 ? 1900
                                                             : 3700;
  int64_t better = step.micro_batch;
  while (static_cast<double>(better) * step.uses_per_weight < enough && better < step.global_batch)
    better = std::min(2 * better, step.global_batch);
  if (better > step.micro_batch) {
    advice.push_back(
        absl::StrCat("micro_batch is ", step.micro_batch,
                     ", so a GPU spends much of its time moving weights and gradients. Try ",
                     better, ". The number of GPUs that the job can use is then ",
                     DivideUp(step.global_batch, better), "."));
  }
  return advice;
}

}  // namespace ddp::engine
