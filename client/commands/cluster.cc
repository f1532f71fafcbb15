// The commands that look at a cluster, or steer one of its jobs or workers.

#include <iostream>

#include "client/commands/commands.h"
#include "client/ui/describe.h"
#include "common/base/text.h"
#include "common/job/json.h"

namespace ddp {
namespace {

int PrintState(const Context& context, const v1::Job& job) {
  context.Print(job, Printable(absl::StrCat("job ", job.id(), " ", v1::Job::State_Name(job.state()),
                                            job.waiting_for().empty() ? "" : ": it needs ",
                                            job.waiting_for())) +
                         "\n");
  return 0;
}

}  // namespace

ExitStatus ShowStatus(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  if (options.job_id.empty()) {
    DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
    context.Print(status, DescribeCluster(status));
  } else {
    DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Get(options.job_id));
    context.Print(job, DescribeJob(job));
  }
  return 0;
}

ExitStatus ShowJobs(const Context& context, const NoOptions& /*options*/) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::ListJobsResponse list, client.List());
  context.Print(list, JobTable(list.jobs()));
  return 0;
}

ExitStatus ShowWorkers(const Context& context, const NoOptions& /*options*/) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(v1::ClusterStatus status, client.Status());
  v1::WorkerList list;
  list.mutable_workers()->Swap(status.mutable_workers());
  context.Print(list, WorkerTable(list.workers()));
  return 0;
}

ExitStatus ShowLogs(const Context& context, const LogsOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  const auto print = [&](const v1::JobUpdate& update) {
    for (const v1::LogLine& entry : update.log()) {
      std::cout << (context.json ? ToJson(entry, JsonStyle::kOneLine) + "\n"
                                 : DescribeLogLine(entry));
    }
    return std::cout.flush() && options.follow;
  };
  DDP_RETURN_IF_ERROR(client.Watch(options.job_id, print).status());
  return 0;
}

ExitStatus Cancel(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_RETURN_IF_ERROR(client.Cancel(options.job_id).status());
  DDP_ASSIGN_OR_RETURN(const v1::Job job,
                       client.Watch(options.job_id, [](const v1::JobUpdate&) { return true; }));
  return PrintState(context, job);
}

ExitStatus Scale(const Context& context, const ScaleOptions& options) {
  DDP_ASSIGN_OR_RETURN(const auto range, ParseWorkerRange(options.workers));
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Scale(options.job_id, range.first, range.second));
  return PrintState(context, job);
}

ExitStatus Pause(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_RETURN_IF_ERROR(client.Pause(options.job_id).status());
  const auto until_paused = [](const v1::JobUpdate& update) {
    return update.job().state() != v1::Job::paused;
  };
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Watch(options.job_id, until_paused));
  return PrintState(context, job);
}

ExitStatus Resume(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Resume(options.job_id));
  return PrintState(context, job);
}

ExitStatus Drain(const Context& context, const DrainOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Worker worker, client.Drain(options.worker_name, options.undo));
  context.Print(worker, Printable(absl::StrCat("worker ", worker.name(), " ",
                                               v1::Worker::State_Name(worker.state()))) +
                            "\n");
  return 0;
}

}  // namespace ddp
