// The commands that steer a cluster's jobs and workers.

#include <iostream>
#include <thread>

#include "client/commands/commands.h"
#include "client/ui/table.h"
#include "common/base/text.h"
#include "common/job/job_check.h"

namespace ddp {
namespace {

constexpr auto kTimeBetweenLooks = std::chrono::milliseconds(100);

std::string StateOf(const v1::Job& job) {
  return Line("job ", job.id(), " ", v1::Job::State_Name(job.state()),
              job.waiting_for().empty() ? "" : ": it needs ", job.waiting_for());
}

absl::Status Refused(const std::string& refusal) {
  return BadInput(refusal,
                  ". The job goes on as it was. Fix that, or add --force to give up the steps "
                  "since its last checkpoint.");
}

// Follows the job until `is_done`, or until it turns the request down.
ExitStatus Await(const Context& context, const CoordinatorClient& client, const std::string& id,
                 const std::function<bool(const v1::Job&)>& is_done) {
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Watch(id, [&](const v1::JobUpdate& update) {
    return update.job().refusal().empty() && !is_done(update.job());
  }));
  if (!job.refusal().empty()) return Refused(job.refusal());
  context.Print(job, StateOf(job));
  return 0;
}

}  // namespace

// All are told first, so that none starts on the workers that another frees.
ExitStatus Cancel(const Context& context, const CancelOptions& options) {
  if (options.job_ids.empty() == options.filter.IsEmpty())
    return BadInput(
        "name the jobs to cancel, either by their ids or with --state, --owner or --name.");
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  std::vector<std::string> ids = options.job_ids;
  if (ids.empty()) {
    DDP_ASSIGN_OR_RETURN(const v1::ListJobsResponse found, FindJobs(client, options.filter));
    for (const v1::Job& job : found.jobs()) {
      if (!IsFinal(job.state())) ids.push_back(job.id());
    }
  }
  const bool is_one = options.job_ids.size() == 1;
  std::vector<std::string> told;
  for (auto id = ids.rbegin(); id != ids.rend(); ++id) {
    const absl::Status status = client.Cancel(*id).status();
    if (is_one || absl::IsUnavailable(status)) DDP_RETURN_IF_ERROR(status);
    status.ok() ? void(told.insert(told.begin(), *id))
                : void(std::cerr << Line("error: ", status.message()));
  }
  v1::ListJobsResponse ended;
  std::string words = ids.empty() ? "no unfinished job fits\n" : "";
  for (const std::string& id : told) {
    DDP_ASSIGN_OR_RETURN(*ended.add_jobs(),
                         client.Watch(id, [](const v1::JobUpdate&) { return true; }));
    words += StateOf(*ended.jobs().rbegin());
  }
  is_one ? context.Print(ended.jobs(0), words) : context.Print(ended, words);
  return told.size() == ids.size() ? 0 : 1;
}

ExitStatus Scale(const Context& context, const ScaleOptions& options) {
  DDP_ASSIGN_OR_RETURN(const auto range, ParseWorkerRange(options.workers));
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_RETURN_IF_ERROR(
      client.Scale(options.job_id, range.first, range.second, options.force).status());
  return Await(context, client, options.job_id, [](const v1::Job& job) {
    return job.members_size() <= job.spec().workers().max() || job.state() != v1::Job::running;
  });
}

ExitStatus Pause(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_RETURN_IF_ERROR(client.Pause(options.job_id, options.force).status());
  return Await(context, client, options.job_id,
               [](const v1::Job& job) { return job.state() == v1::Job::paused; });
}

ExitStatus Resume(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(const v1::Job job, client.Resume(options.job_id, options.force));
  context.Print(job, StateOf(job));
  return 0;
}

ExitStatus Migrate(const Context& context, const JobOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_RETURN_IF_ERROR(client.Migrate(options.job_id, options.force).status());
  const auto has_left = [&] {
    const v1::ClusterStatus status = client.Status().value_or(v1::ClusterStatus());
    return std::ranges::count(status.workers(), options.job_id, &v1::Worker::job_id) == 0;
  };
  return Await(context, client, options.job_id,
               [&](const v1::Job& job) { return job.state() != v1::Job::waiting || has_left(); });
}

ExitStatus Drain(const Context& context, const DrainOptions& options) {
  DDP_ASSIGN_OR_RETURN(const CoordinatorClient client, context.Connect());
  DDP_ASSIGN_OR_RETURN(v1::Worker worker,
                       client.Drain(options.worker_name, options.undo, options.force));
  while (!TakesWork(worker) && !worker.job_id().empty()) {
    std::this_thread::sleep_for(kTimeBetweenLooks);
    DDP_ASSIGN_OR_RETURN(const v1::ClusterStatus status, client.Status());
    const auto found = std::ranges::find(status.workers(), worker.name(), &v1::Worker::name);
    if (found == status.workers().end()) break;
    worker = *found;
  }
  if (!worker.refusal().empty()) return Refused(worker.refusal());
  context.Print(worker,
                Line("worker ", worker.name(), " ", v1::Worker::State_Name(worker.state())));
  return 0;
}

}  // namespace ddp
