#include <unistd.h>

#include <iostream>

#include "client/api/coordinator_client.h"
#include "client/api/interruption.h"
#include "client/api/shipping.h"
#include "client/commands/commands.h"
#include "client/ui/describe.h"
#include "client/ui/progress_view.h"
#include "common/base/text.h"
#include "common/job/job_file.h"

namespace ddp {
namespace {

// --local decides the number of workers, unless --set says otherwise.
absl::StatusOr<v1::JobSpec> SpecForLocal(std::vector<std::string> overrides, const JobLoader& load,
                                         int64_t local) {
  // That number is also what `exact` takes for a missing world_size.
  std::vector<std::string> fixed = overrides;
  fixed.insert(fixed.begin(), absl::StrCat("workers=", local));
  if (const absl::StatusOr<v1::JobSpec> spec = load(fixed); spec.ok() && spec->exact())
    overrides.push_back(absl::StrCat("world_size=", spec->world_size()));
  overrides.insert(overrides.begin(), absl::StrCat("workers={min: 1, max: ", local, "}"));
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, load(overrides));
  if (spec.workers().min() > local) {
    return BadInput("the job asks for ", Count(spec.workers().min(), "worker"),
                    ", but --local starts ", local, ". Leave workers to --local.");
  }
  return spec;
}

bool EnoughWorkers(const CoordinatorClient& client, const v1::Job& job) {
  const auto workers = client.Status().value_or(v1::ClusterStatus()).workers();

  return std::count_if(workers.begin(), workers.end(), TakesWork) >= job.spec().workers().min();
}

absl::StatusOr<v1::Job> Follow(const CoordinatorClient& client, const std::string& id, int fd,
                               const std::string& why_cpu, bool local, RankLogs& logs) {
  ProgressView view(fd);
  return client.Watch(id, [&](const v1::JobUpdate& update) {
    v1::Job job = update.job();
    if (!why_cpu.empty() && job.members_size() > 0) job.mutable_members(0)->set_why_cpu(why_cpu);
    google::protobuf::RepeatedPtrField<v1::LogLine> shown;
    for (const v1::LogLine& line : update.log()) {
      if (logs.Take(line)) *shown.Add() = line;
    }
    view.Show(job, shown);
    // Nobody will start another worker for a private cluster.
    if (local && job.state() == v1::Job::queued) return job.waiting_for().empty();
    return !local || job.state() != v1::Job::waiting || EnoughWorkers(client, job);
  });
}

}  // namespace

ExitStatus Submit(const Context& context, const SubmitOptions& options) {
  const auto load = [&](const std::vector<std::string>& overrides) {
    absl::StatusOr<v1::JobSpec> spec = LoadJobFile(options.job.path, overrides);
    if (spec.ok() && options.trace) spec->set_trace(true);
    if (spec.ok() && options.profile) spec->set_profile(true);
    return spec;
  };
  return SubmitAndFollow(context, options.launch, options.job.overrides, load);
}

ExitStatus SubmitAndFollow(const Context& context, const LaunchOptions& options,
                           const std::vector<std::string>& overrides, const JobLoader& load) {
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, load(overrides));
  DDP_ASSIGN_OR_RETURN(RankLogs logs, RankLogs::Open(options.logs));
  BlockStopSignals();
  Interruption interruption(!options.local.workers.empty());
  std::unique_ptr<LocalCluster> local;
  LocalPlan plan;
  if (!options.local.workers.empty()) {
    DDP_ASSIGN_OR_RETURN(plan, LocalPlan::Make(options.local, spec.device()));
    DDP_ASSIGN_OR_RETURN(spec, SpecForLocal(overrides, load, std::ssize(plan.worker_flags)));
    setenv("DDP_STDIN", absl::StrCat("/proc/", getpid(), "/fd/0").c_str(), /*replace=*/1);
    DDP_ASSIGN_OR_RETURN(local, LocalCluster::Start(plan, !spec.command().empty()));
  }
  if (options.resume || options.reschedule) spec.set_resume(true);
  if (options.reschedule) spec.set_reschedule(true);
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client,
                       local ? local->Connect() : context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::SubmitJobRequest request,
                       RequestFor(client, spec, local != nullptr));
  if (local) DDP_RETURN_IF_ERROR(local->AwaitWorkers(client));

  DDP_ASSIGN_OR_RETURN(v1::Job job, interruption.Submit(client, request));
  if (options.detach) {
    context.Print(job, absl::StrCat("submitted job ", job.id(),
                                    "; follow it with: ddpctl logs --follow ", job.id(), "\n"));
    return job.state() == v1::Job::failed ? 1 : 0;
  }
  // With --json, standard output holds one object and nothing else. A command has it to itself.
  std::ostream& narration = context.json || !spec.command().empty() ? std::cerr : std::cout;
  if (!local) narration << "submitted job " << job.id() << "; Ctrl-C cancels it" << std::endl;
  DDP_ASSIGN_OR_RETURN(job, Follow(client, job.id(), context.json ? STDERR_FILENO : STDOUT_FILENO,
                                   plan.why_cpu, local != nullptr, logs));
  if (job.state() == v1::Job::queued) return BadInput("the job needs ", job.waiting_for(), ".");
  if (job.state() == v1::Job::waiting)
    return BadInput("too few local workers are left. Continue with --resume.");

  const bool succeeded = job.state() == v1::Job::succeeded;
  if (succeeded && AwaitsDownload(job)) {
    DDP_RETURN_IF_ERROR(Within(
        absl::StrCat("job ", job.id(), " succeeded, but `ddpctl download ", job.id(), "` failed"),
        FetchResults(client, job.id(), job.spec().output()).status()));
  }
  if (succeeded && !context.json) narration << DescribeResult(job);
  context.Print(job, "");
  if (succeeded) return 0;
  std::cerr << (job.state() == v1::Job::cancelled ? "the job was cancelled"
                                                  : "error: " + Printable(job.error()))
            << '\n';
  return interruption.signal() != 0 ? kSignalExitBase + interruption.signal() : 1;
}

}  // namespace ddp
