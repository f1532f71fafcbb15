// The engine as a program. ddp-worker and ddpctl start it; its arguments are no public interface.

#include <unistd.h>

#include <csignal>
#include <iostream>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "common/job/job_file.h"
#include "common/os/files.h"
#include "worker/engine/backend/open_device.h"
#include "worker/engine/tools/gpu_plan.h"
#include "worker/engine/tools/inspect.h"
#include "worker/engine/tools/plan.h"
#include "worker/engine/tools/predict.h"
#include "worker/engine/tools/probe.h"
#include "worker/engine/tools/reproduce.h"
#include "worker/engine/tools/self_test.h"
#include "worker/engine/tools/trial.h"
#include "worker/engine/train/own_loss.h"
#include "worker/engine/train/supervised.h"
#include "worker/engine/train/trainer.h"
#include "worker/engine/workload/stored_weights.h"

namespace ddp::engine {
namespace {

constexpr char kUsage[] = R"(To train, use ddpctl submit. DEVICE is cpu:THREADS or cuda:INDEX.
  ddp-trainer gpus                         write a ddp.v1.GpuInventory
  ddp-trainer describe DEVICE              write a ddp.v1.Device
  ddp-trainer self-test DEVICE             compare every kernel with the CPU's; on a GPU, test NCCL
  ddp-trainer nccl-test DEVICE             run NCCL on one rank
  ddp-trainer train DEVICE                 serve a worker daemon
  ddp-trainer run DEVICE JOB [KEY=VALUE]   train alone, without a cluster
  ddp-trainer inspect FORM MODEL SIZE...   FORM is text or json
  ddp-trainer evaluate DEVICE FORM FILE    these two read a ddp.v1.JobSpec from standard input
  ddp-trainer predict DEVICE FORM FILE [raw]
  ddp-trainer reproduce DEVICE             read a ddp.v1.ReproduceRequest, and write a Reproduction
  ddp-trainer trial MODEL FOLDER           compute a step for ddpctl.export's check
  ddp-trainer files MODEL INIT             list their other files, each followed by a zero byte
  ddp-trainer plan DEVICE                  read a ddp.v1.Forecast, and write it filled in
  ddp-trainer gpu-plan GPU                 read a ddp.v1.JobSpec, and write a ddp.v1.GpuPlanReport
)";

absl::Status Answer(const google::protobuf::MessageLite& message) {
  return WriteAll(STDOUT_FILENO, "the answer", message.SerializeAsString());
}

template <typename Message>
absl::StatusOr<Message> Question() {
  DDP_ASSIGN_OR_RETURN(const std::string bytes, ReadAll(STDIN_FILENO, "the job", 1 << 24));
  Message message;
  if (!message.ParseFromString(bytes)) return BadInput("standard input holds no job");
  return message;
}

absl::Status ReportNcclTest(const std::string& device_name) {
  DDP_ASSIGN_OR_RETURN(const std::string line, TestNccl(device_name));
  std::cout << line << '\n';
  return absl::OkStatus();
}

absl::Status RunAlone(Device& device, const std::string& job_file,
                      const std::vector<std::string>& overrides) {
  DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJobFile(job_file, overrides));
  DDP_ASSIGN_OR_RETURN(const Workload workload, LoadAndTry(spec, device));
  runtime::SoloLink link;
  DDP_ASSIGN_OR_RETURN(const v1::Device probed, ProbeDevice(device));
  v1::Prepare job;
  job.set_run_id(absl::StrCat(RandomBits()));
  Trainer trainer(workload, device, probed.fingerprint(), link, job);
  trainer.session().AwaitGeneration();
  absl::Status status = trainer.Run();
  trainer.session().recorder().End(v1::Job::failed, Printable(status.message()));
  return status;
}

absl::Status Main(const std::vector<std::string>& words) {
  if (words.size() == 1 && words[0] == "gpus") return Answer(TakeGpuInventory());
  if (words.size() == 2 && words[0] == "train") return TrainForDaemon(words[1], ProbeDevice);
  if (words.size() == 3 && words[0] == "trial") return RunTrial(words[1], words[2]);
  if (words.size() == 3 && words[0] == "files") {
    for (const std::string& path : FilesBesideWeights(words[2])) std::cout << path << '\0';
    for (const std::string& path : Model::DataFilesOf(words[1])) std::cout << path << '\0';
    return absl::OkStatus();
  }
  if (words.size() == 2 && words[0] == "plan") {
    DDP_ASSIGN_OR_RETURN(v1::Forecast forecast, Question<v1::Forecast>());
    DDP_RETURN_IF_ERROR(FillForecast(words[1], forecast));
    return Answer(forecast);
  }
  if (words.size() == 2 && words[0] == "gpu-plan") {
    DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, Question<v1::JobSpec>());
    DDP_ASSIGN_OR_RETURN(const v1::GpuPlanReport report, ReportGpuPlan(words[1], spec));
    return Answer(report);
  }
  if (words.size() >= 3 && words[0] == "inspect")
    return Inspect(words[2], {words.begin() + 3, words.end()}, words[1] == "json", std::cout);
  if (words.size() >= 2) {
    DDP_ASSIGN_OR_RETURN(const std::unique_ptr<Device> device, OpenDevice(words[1]));
    if (words[0] == "describe") {
      DDP_ASSIGN_OR_RETURN(const v1::Device probed, ProbeDevice(*device));
      return Answer(probed);
    }
    if (words[0] == "reproduce") {
      DDP_ASSIGN_OR_RETURN(const auto request, Question<v1::ReproduceRequest>());
      DDP_ASSIGN_OR_RETURN(const v1::Reproduction found, Reproduce(*device, request));
      return Answer(found);
    }
    if (words[0] == "nccl-test") return ReportNcclTest(words[1]);
    if (words[0] == "self-test") {
      DDP_RETURN_IF_ERROR(SelfTest(*device, std::cout));
      return device->traits().kind == "cuda" ? ReportNcclTest(words[1]) : absl::OkStatus();
    }
    if ((words[0] == "evaluate" || words[0] == "predict") && words.size() > 3) {
      DDP_ASSIGN_OR_RETURN(const v1::JobSpec spec, Question<v1::JobSpec>());
      const ScoringOptions options = {words[3], words[2] == "json", words.size() > 4};
      return (words[0] == "evaluate" ? EvaluateModel : Predict)(*device, spec, options);
    }
    if (words[0] == "run" && words.size() > 2)
      return RunAlone(*device, words[2], {words.begin() + 3, words.end()});
  }
  std::cerr << kUsage;
  return BadInput("unknown arguments");
}

}  // namespace
}  // namespace ddp::engine

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);  // A file-size limit is then an error like a full disk.
  absl::Status status = ddp::engine::Main({argv + 1, argv + argc});
  status.Update(ddp::FlushOutput());
  if (!status.ok()) std::cerr << ddp::Printable(status.message()) << '\n';
  return status.ok() ? 0 : 1;
}
