// ddpctl plan: says which hardware is meant, and has the engine predict the rest.

#include <set>

#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "client/api/coordinator_client.h"
#include "client/commands/commands.h"
#include "client/commands/staged_files.h"
#include "client/ui/describe.h"
#include "client/ui/table.h"
#include "common/job/gpu_probe.h"
#include "common/job/taken_gpus.h"
#include "common/os/cores.h"
#include "ddp/v1/advice.pb.h"

namespace ddp {
namespace {

constexpr int kMaxPlannedWorkers = 256;
constexpr double kUsualLink = 10e9 / 8;

absl::StatusOr<v1::Hardware> Described(const std::string& text) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(text, absl::MaxSplits(absl::ByAnyChar("xX"), 1));
  int workers = 0;
  const int64_t bytes = ParseBytes(parts.second).value_or(0);
  if (!absl::SimpleAtoi(parts.first, &workers) || workers < 1 || workers > kMaxPlannedWorkers ||
      bytes < 1000) {
    return BadInput("--hardware cannot be ", Quoted(text), ". Write the workers, at most ",
                    kMaxPlannedWorkers, ", and each one's memory, such as 4x20GB.");
  }
  v1::Hardware hardware;
  hardware.set_name(text);
  hardware.set_workers(workers);
  hardware.set_memory_bytes(bytes);
  return hardware;
}

absl::StatusOr<v1::Hardware> ThisHost(const PlanOptions& options, const v1::JobSpec& spec) {
  DDP_ASSIGN_OR_RETURN(const LocalPlan plan, LocalPlan::Make(options.local, spec.device()));
  v1::Hardware hardware;
  hardware.set_name("this host");
  hardware.set_workers(static_cast<int>(plan.worker_flags.size()));
  hardware.set_threads(UsableCores() / hardware.workers());
  if (plan.worker_flags[0][1].starts_with("cpu")) hardware.set_cores(UsableCores());
  return hardware;
}

absl::StatusOr<v1::Hardware> Cluster(const Context& context, const v1::JobSpec& spec) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  const absl::StatusOr<v1::ClusterStatus> status = client.Status();
  if (absl::StartsWith(status.status().message(), "no coordinator")) {
    return BadInput("no coordinator answers at ", context.coordinator.address,
                    ". Name one, or plan with --local N or --hardware 4x20GB.");
  }
  DDP_RETURN_IF_ERROR(status.status());
  v1::Hardware hardware;
  std::set<std::string> hosts;
  TakenGpus gpus;
  for (const v1::Worker& worker : status->workers()) {
    const v1::Device& device = worker.device();
    if (!TakesWork(worker) || (spec.device() != "auto" && spec.device() != device.kind()) ||
        hardware.workers() == std::min(spec.workers().max(), kMaxPlannedWorkers) ||
        !gpus.Take(device, worker.host()))
      continue;
    hardware.set_memory_bytes(hosts.empty()
                                  ? device.memory_bytes()
                                  : std::min(hardware.memory_bytes(), device.memory_bytes()));
    hardware.set_threads(hosts.empty() ? device.streams()
                                       : std::min(hardware.threads(), device.streams()));
    hardware.set_workers(hardware.workers() + 1);
    hosts.insert(worker.host());
  }
  if (hosts.empty())
    return BadInput(
        "the cluster has no worker for this job. Start one, or plan with --hardware 4x20GB.");
  hardware.set_name("the cluster");
  if (hosts.size() > 1) hardware.set_link_bytes_per_second(kUsualLink);
  return hardware;
}

absl::Status AddSetups(const Context& context, const PlanOptions& options, v1::Forecast& forecast) {
  for (const std::string& text : options.hardware) {
    DDP_ASSIGN_OR_RETURN(*forecast.add_setups()->mutable_hardware(), Described(text));
  }
  if (!options.local.workers.empty() || options.hardware.empty()) {
    DDP_ASSIGN_OR_RETURN(*forecast.add_setups()->mutable_hardware(),
                         options.local.workers.empty() ? Cluster(context, forecast.spec())
                                                       : ThisHost(options, forecast.spec()));
  }
  const std::optional<int64_t> link = ParseBytes(absl::StripSuffix(options.link, "/s"));
  if (!options.link.empty() && link.value_or(0) < 1000)
    return BadInput("--link cannot be ", Quoted(options.link), ". Write it like 25Gbit or 12GB.");
  for (v1::Forecast::Setup& setup : *forecast.mutable_setups()) {
    v1::Hardware& hardware = *setup.mutable_hardware();
    hardware.set_threads(std::clamp(hardware.threads(), 1, UsableCores()));
    hardware.set_speed(options.speed);
    if (link) hardware.set_link_bytes_per_second(static_cast<double>(*link));
  }
  return absl::OkStatus();
}

std::string DescribeSetup(v1::TrainingPlan plan, const v1::Forecast::Setup& setup) {
  const v1::Hardware& hardware = setup.hardware();
  plan.set_workers(hardware.workers());
  const auto link = static_cast<int64_t>(hardware.link_bytes_per_second());
  std::vector<Row> rows = {
      {"STRATEGY", "MEMORY EACH", "PROCESS", "STEP", "SAMPLES/S", "COMPUTING", "NOTE"}};
  for (const v1::Estimate& each : setup.predictions()) {
    const bool timed = each.has_step_seconds();
    rows.push_back({each.stages() > 1
                        ? absl::StrCat(each.strategy(), ", ", each.stages(), " stages")
                        : each.strategy(),
                    FormatBytes(each.planned_bytes()),
                    each.has_peak_resident_bytes() ? FormatBytes(each.peak_resident_bytes()) : "",
                    timed ? absl::StrFormat("%.1f ms", 1e3 * each.step_seconds()) : "",
                    timed ? WithCommas(std::llround(each.samples_per_second())) : "",
                    timed ? absl::StrFormat("%.0f%%", 100 * each.compute_share()) : "",
                    !each.fits()    ? "does not fit"
                    : each.chosen() ? "auto takes this"
                    : timed         ? ""
                                    : "too large to time on this host"});
  }
  return "\n" +
         Line(hardware.name(), ": ", Count(hardware.workers(), "worker"),
              hardware.speed() == 1 ? ""
                                    : absl::StrCat(", each ", hardware.speed(),
                                                   " times as fast as this host's device"),
              hardware.workers() == 1 ? ""
              : link > 0              ? ", with links of " + FormatBytes(link) + "/s"
                                      : ", within one host") +
         Line(DescribeSplit(plan)) + FormatTable(rows) +
         (setup.problem().empty() ? "" : Line(setup.problem()));
}

}  // namespace

ExitStatus Plan(const Context& context, const PlanOptions& options) {
  if (!options.gpu.empty()) return PlanForGpu(context, options.job, options.gpu, false);
  v1::Forecast forecast;
  DDP_ASSIGN_OR_RETURN(*forecast.mutable_spec(), options.job.Load());
  StagedFiles staged;
  DDP_RETURN_IF_ERROR(staged.Stage(*forecast.mutable_spec()));
  if (!forecast.spec().command().empty())
    return BadInput(options.job.path, " has a command. plan needs a job with a model.");
  DDP_RETURN_IF_ERROR(AddSetups(context, options, forecast));
  DDP_ASSIGN_OR_RETURN(std::string device, DeviceFor(forecast.spec()));
  if (forecast.setups().rbegin()->hardware().cores() > 0) device = "cpu";
  DDP_ASSIGN_OR_RETURN(forecast,
                       AskTrainer<v1::Forecast>({"plan", device}, forecast.SerializeAsString()));

  const v1::TrainingPlan& plan = forecast.plan();
  std::string text =
      Line(forecast.spec().name(), ": ", Count(plan.parameters(), "parameter"), ", ",
           Count(plan.train_samples(), "training sample"), ", ", Count(plan.total_steps(), "step"));
  for (const v1::Forecast::Setup& setup : forecast.setups()) text += DescribeSetup(plan, setup);
  text += "\nThese are predictions; ddpctl compare measures. They assume:\n";
  for (const std::string& assumption : forecast.assumptions()) text += Line("- ", assumption);
  context.Print(forecast, text);
  return 0;
}

}  // namespace ddp
