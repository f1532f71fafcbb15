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
absl::StatusOr<v1::JobSpec> SpecForLocal(const CommandLine& line, const JobLoader& load,
                                         int64_t local) {
  std::vector<std::string> overrides = line.overrides;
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
                               const std::string& why_cpu, bool local) {
  ProgressView view(fd);
  return client.Watch(id, [&](const v1::JobUpdate& update) {
    v1::Job job = update.job();
    if (!why_cpu.empty() && job.members_size() > 0) job.mutable_members(0)->set_why_cpu(why_cpu);
    view.Show(job, update.log());
    // Nobody will start another worker for a private cluster.
    return !local || job.state() != v1::Job::waiting || EnoughWorkers(client, job);
  });
}

}  // namespace

absl::StatusOr<int> Submit(const CommandLine& line) {
  return SubmitAndFollow(line, [&](const std::vector<std::string>& overrides) {
    return LoadJobFile(line.job_file, overrides);
  });
}

absl::StatusOr<int> SubmitAndFollow(const CommandLine& line, const JobLoader& load) {
  DDP_ASSIGN_OR_RETURN(v1::JobSpec spec, load(line.overrides));
  BlockStopSignals();
  Interruption interruption;
  std::unique_ptr<LocalCluster> local;
  LocalPlan plan;
  if (!line.local.workers.empty()) {
    DDP_ASSIGN_OR_RETURN(plan, LocalPlan::Make(line.local, spec.device()));
    DDP_ASSIGN_OR_RETURN(spec, SpecForLocal(line, load, std::ssize(plan.worker_flags)));
    DDP_ASSIGN_OR_RETURN(local, LocalCluster::Start(plan, !spec.command().empty()));
  }
  if (line.resume) spec.set_resume(true);
  if (line.trace) spec.set_trace(true);
  if (line.profile) spec.set_profile(true);
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, local ? local->Connect() : Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::SubmitJobRequest request,
                       RequestFor(client, spec, local != nullptr));
  if (local) DDP_RETURN_IF_ERROR(local->AwaitWorkers(client));

  DDP_ASSIGN_OR_RETURN(v1::Job job, interruption.Submit(client, request));
  if (line.detach) {
    Print(line, job,
          absl::StrCat("submitted job ", job.id(), "; follow it with: ddpctl logs --follow ",
                       job.id(), "\n"));
    return job.state() == v1::Job::failed ? 1 : 0;
  }
  // With --json, standard output holds one object and nothing else. A command has it to itself.
  std::ostream& narration = line.json || !spec.command().empty() ? std::cerr : std::cout;
  if (!local) narration << "submitted job " << job.id() << "; Ctrl-C cancels it" << std::endl;
  DDP_ASSIGN_OR_RETURN(job, Follow(client, job.id(), line.json ? STDERR_FILENO : STDOUT_FILENO,
                                   plan.why_cpu, local != nullptr));
  if (job.state() == v1::Job::waiting)
    return BadInput("too few local workers are left. Continue with --resume.");

  const bool succeeded = job.state() == v1::Job::succeeded;
  if (succeeded && AwaitsDownload(job)) {
    DDP_RETURN_IF_ERROR(Within(
        absl::StrCat("job ", job.id(), " succeeded, but `ddpctl download ", job.id(), "` failed"),
        FetchResults(client, job.id(), job.spec().output()).status()));
  }
  if (succeeded && !line.json) narration << DescribeResult(job);
  Print(line, job, "");
  if (succeeded) return 0;
  std::cerr << (job.state() == v1::Job::cancelled ? "the job was cancelled"
                                                  : "error: " + Printable(job.error()))
            << '\n';
  return interruption.signal() != 0 ? kSignalExitBase + interruption.signal() : 1;
}

}  // namespace ddp
