// The commands that look at a cluster.

#include <fnmatch.h>

#include <iostream>

#include "client/commands/commands.h"
#include "client/ui/describe.h"
#include "common/base/text.h"
#include "common/job/json.h"

namespace ddp {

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

absl::StatusOr<v1::ListJobsResponse> FindJobs(const CoordinatorClient& client,
                                              const JobFilter& filter) {
  v1::ListJobsRequest request;
  request.set_owner(Printable(filter.owner));
  request.set_name(Printable(filter.name));
  DDP_ASSIGN_OR_RETURN(v1::ListJobsResponse list, client.List(request));
  // An older coordinator ignores the request's filters, and `cancel` must not.
  const auto is_unwanted = [&](const v1::Job& job) {
    return (!filter.states.empty() &&
            std::ranges::count(filter.states, v1::Job::State_Name(job.state())) == 0) ||
           (!filter.owner.empty() && job.owner() != filter.owner) ||
           (!filter.name.empty() &&
            fnmatch(filter.name.c_str(), job.spec().name().c_str(), 0) != 0);
  };
  auto& jobs = *list.mutable_jobs();
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(), is_unwanted), jobs.end());
  if (filter.last > 0) jobs.DeleteSubrange(0, std::max(jobs.size() - filter.last, 0));
  return list;
}

ExitStatus ShowJobs(const Context& context, const JobFilter& filter) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::ListJobsResponse list, FindJobs(client, filter));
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

ExitStatus ShowStacks(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::GetStacksResponse all, client.Stacks(options.job_id));
  context.Print(all, DescribeStacks(all));
  return 0;
}

}  // namespace ddp
