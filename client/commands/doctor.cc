#include "client/commands/commands.h"
#include "common/base/text.h"
#include "common/job/gpu_probe.h"
#include "common/os/cores.h"
#include "ddp/v1/model_tools.pb.h"

namespace ddp {
namespace {

std::string Version(const char* what, const std::string& version) {
  return version.empty() ? "" : absl::StrCat(what, Printable(version), "\n");
}

std::string DescribeDiagnosis(const v1::Diagnosis& diagnosis) {
  const v1::GpuInventory& cuda = diagnosis.cuda();
  std::string text = absl::StrCat(
      diagnosis.cpu().description(), ": ready\n", Version("driver:   up to CUDA ", cuda.driver()),
      Version("toolkit:  CUDA ", cuda.toolkit()), Version("cuDNN:    ", cuda.cudnn()),
      Version("cuBLASLt: ", cuda.cublas()), Version("NCCL:     ", cuda.nccl()));
  if (cuda.gpus().empty()) absl::StrAppend(&text, "no GPU: ", Printable(cuda.problem()), ".\n");
  for (const v1::Diagnosis::SelfTest& test : diagnosis.self_tests()) {
    const v1::Gpu& gpu = cuda.gpus(test.gpu());
    absl::StrAppend(&text, "cuda:", gpu.index(), " ", Printable(gpu.name()), ", ",
                    FormatBytes(gpu.memory_bytes()), ", ", gpu.uuid(), ": ",
                    test.passed() ? "agrees with the CPU" : "FAILED: " + Printable(test.output()),
                    "\n");
  }
  return text;
}

}  // namespace

// Having no GPU is no failure. Having one that does not work is.
ExitStatus Doctor(const Context& context, const DoctorOptions& options) {
  if (!options.job.path.empty()) return PlanForGpu(context, options.job, options.gpu, true);
  v1::Diagnosis diagnosis;
  DDP_ASSIGN_OR_RETURN(*diagnosis.mutable_cpu(),
                       DescribeDevice(absl::StrCat("cpu:", UsableCores())));
  *diagnosis.mutable_cuda() = ProbeGpus();
  bool healthy = true;
  for (const v1::Gpu& gpu : diagnosis.cuda().gpus()) {
    const absl::StatusOr<std::string> output =
        Subprocess::Output({TrainerPath(), "self-test", absl::StrCat("cuda:", gpu.index())});
    v1::Diagnosis::SelfTest& test = *diagnosis.add_self_tests();
    test.set_gpu(gpu.index());
    test.set_passed(output.ok());
    test.set_output(output.ok() ? *output : Printable(output.status().message()));
    healthy &= output.ok();
  }
  context.Print(diagnosis, DescribeDiagnosis(diagnosis));
  return healthy ? 0 : 1;
}

}  // namespace ddp
