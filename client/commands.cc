#include "client/commands.h"

#include <iostream>

#include "client/coordinator_client.h"
#include "client/describe.h"
#include "common/json.h"

namespace ddp {
namespace {

absl::StatusOr<CoordinatorClient> Connect(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const Endpoint endpoint, CoordinatorOf(line));
  return CoordinatorClient(endpoint);
}

}  // namespace

void Print(const CommandLine& line, const google::protobuf::Message& message,
           const std::string& words) {
  std::cout << (line.json ? ToJson(message, JsonStyle::kIndented) + "\n" : words) << std::flush;
}

absl::StatusOr<Endpoint> CoordinatorOf(const CommandLine& line) {
  return Within("--coordinator", ParseEndpoint(line.coordinator, kDefaultRpcPort));
}

absl::StatusOr<int> ShowStatus(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  if (line.job_id.empty()) {
    DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
    Print(line, status, DescribeCluster(status));
  } else {
    DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Get(line.job_id));
    Print(line, job, DescribeJob(job));
  }
  return 0;
}

absl::StatusOr<int> ShowJobs(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::ListJobsResponse list, client.List());
  Print(line, list, JobTable(list.jobs()));
  return 0;
}

absl::StatusOr<int> ShowWorkers(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(v1::ClusterStatus status, client.Status());
  v1::WorkerList list;
  list.mutable_workers()->Swap(status.mutable_workers());
  Print(line, list, WorkerTable(list.workers()));
  return 0;
}

absl::StatusOr<int> ShowLogs(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  const auto print = [&](const v1::JobUpdate& update) {
    for (const v1::LogLine& entry : update.log()) {
      std::cout << (line.json ? ToJson(entry, JsonStyle::kOneLine) + "\n" : DescribeLogLine(entry));
    }
    return std::cout.flush() && line.follow;
  };
  DDP_RETURN_IF_ERROR(client.Watch(line.job_id, print).status());
  return 0;
}

absl::StatusOr<int> Cancel(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_RETURN_IF_ERROR(client.Cancel(line.job_id).status());
  DDP_ASSIGN_OR_RETURN(const v1::Job job,
                       client.Watch(line.job_id, [](const v1::JobUpdate&) { return true; }));
  Print(line, job, absl::StrCat("job ", job.id(), " ", v1::Job::State_Name(job.state()), "\n"));
  return 0;
}

}  // namespace ddp
