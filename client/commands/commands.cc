#include "client/commands/commands.h"

#include <iostream>

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "client/api/coordinator_client.h"
#include "client/ui/describe.h"
#include "common/base/text.h"
#include "common/job/json.h"

namespace ddp {
namespace {

int PrintState(const CommandLine& line, const v1::Job& job) {
  Print(line, job,
        Printable(absl::StrCat("job ", job.id(), " ", v1::Job::State_Name(job.state()),
                               job.waiting_for().empty() ? "" : ": it needs ", job.waiting_for())) +
            "\n");
  return 0;
}

}  // namespace

void Print(const CommandLine& line, const google::protobuf::Message& message,
           const std::string& words) {
  std::cout << (line.json ? ToJson(message, JsonStyle::kIndented) + "\n" : words) << std::flush;
}

absl::StatusOr<CoordinatorClient> Connect(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const Route route, Route::To(line.coordinator));
  return CoordinatorClient(route);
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
  return PrintState(line, job);
}

absl::StatusOr<std::pair<int, int>> ParseWorkerRange(const std::string& text) {
  const std::vector<std::string> ends = absl::StrSplit(text, '-');
  int least = 0;
  int most = 0;
  if (ends.size() > 2 || !absl::SimpleAtoi(ends.front(), &least) ||
      !absl::SimpleAtoi(ends.back(), &most)) {
    return BadInput(Quoted(text), " is not a number of workers. Write it like 4 or 2-8.");
  }
  return std::pair(least, most);
}

absl::StatusOr<int> Scale(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const auto range, ParseWorkerRange(line.workers));
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Scale(line.job_id, range.first, range.second));
  return PrintState(line, job);
}

absl::StatusOr<int> Pause(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_RETURN_IF_ERROR(client.Pause(line.job_id).status());
  const auto until_paused = [](const v1::JobUpdate& update) {
    return update.job().state() != v1::Job::paused;
  };
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Watch(line.job_id, until_paused));
  return PrintState(line, job);
}

absl::StatusOr<int> Resume(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Resume(line.job_id));
  return PrintState(line, job);
}

absl::StatusOr<int> Drain(const CommandLine& line) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, Connect(line));
  DDP_ASSIGN_OR_RETURN(const v1::Worker worker, client.Drain(line.worker_name, line.undo));
  Print(line, worker,
        Printable(
            absl::StrCat("worker ", worker.name(), " ", v1::Worker::State_Name(worker.state()))) +
            "\n");
  return 0;
}

}  // namespace ddp
