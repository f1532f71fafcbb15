// What a Cluster tells about itself.

#include <fnmatch.h>

#include <regex>

#include "common/base/text.h"
#include "common/job/job_check.h"
#include "coordinator/core/cluster.h"

namespace ddp::coordinator {
namespace {

constexpr int kFinishedJobsInStatus = 100;

bool Fits(const v1::ListJobsRequest& request, const v1::Job& job) {
  return (request.state() == v1::Job::unknown || request.state() == job.state()) &&
         (request.owner().empty() || request.owner() == job.owner()) &&
         (request.name().empty() ||
          fnmatch(request.name().c_str(), job.spec().name().c_str(), 0) == 0);
}

}  // namespace

v1::Job Shown(v1::Job job) {
  for (auto& [name, value] : *job.mutable_spec()->mutable_env()) value = "(hidden)";
  // An index's address may hold a password.
  if (std::string& lock = *job.mutable_spec()->mutable_requirements_lock();
      lock.find('@') != std::string::npos) {
    static const std::regex kCredentials("://[^/@\\s]{1,2000}@");
    lock = std::regex_replace(lock, kCredentials, "://(hidden)@");
  }
  return job;
}

absl::StatusOr<const Job*> Cluster::Find(const std::string& id) const {
  int64_t number = 0;
  const auto found = absl::SimpleAtoi(id, &number) ? jobs_.find(number) : jobs_.end();
  if (found != jobs_.end()) return &found->second;
  return absl::NotFoundError(
      absl::StrCat("there is no job ", Quoted(id), ". `ddpctl jobs` lists the ids."));
}

const Job* Cluster::FindRepeated(const v1::SubmitJobRequest& request,
                                 const std::string& owner) const {
  if (request.request_id().empty()) return nullptr;
  for (const auto& [number, run] : jobs_) {
    if (run.stored().request_id() == request.request_id() && run.job().owner() == owner)
      return &run;
  }
  return nullptr;
}

v1::Worker Cluster::Describe(const Worker& worker) const {
  const v1::Hello& hello = worker.info.hello;
  v1::Worker described;
  described.set_name(hello.name());
  described.set_state(worker.job == nullptr ? v1::Worker::idle : v1::Worker::busy);
  if (cordoned_.contains(hello.name())) described.set_state(cordoned_.at(hello.name()));
  described.set_host(hello.host());
  described.set_address(hello.address());
  described.set_pid(hello.pid());
  described.set_allows_commands(hello.allows_commands());
  *described.mutable_device() = hello.device();
  if (worker.job != nullptr) described.set_job_id(worker.job->job().id());
  described.set_last_seen_time(worker.info.last_seen);
  described.set_build(Printable(hello.build()));
  described.set_refusal(worker.refusal);
  if (worker.gpu_health) *described.mutable_gpu_health() = *worker.gpu_health;
  return described;
}

v1::ClusterStatus Cluster::Status() const {
  v1::ClusterStatus status;
  status.set_version(DDP_VERSION);
  for (const auto& [name, connection] : by_name_)
    *status.add_workers() = Describe(workers_.at(connection));
  for (const v1::Worker& worker : lost_) *status.add_workers() = worker;
  for (const Job* run : unfinished_) {
    if (!run->active()) continue;
    status.set_workers_needed(status.workers_needed() + run->min_workers());
    status.set_workers_wanted(status.workers_wanted() + run->max_workers());
  }
  std::map<v1::Job::State, int64_t> counts;
  int finished = 0;
  for (auto entry = jobs_.rbegin(); entry != jobs_.rend(); ++entry) {
    const v1::Job& job = entry->second.job();
    ++counts[job.state()];
    if (!IsFinal(job.state()) || ++finished <= kFinishedJobsInStatus)
      *status.add_jobs() = Shown(job);
  }
  std::reverse(status.mutable_jobs()->pointer_begin(), status.mutable_jobs()->pointer_end());
  for (const auto& [state, count] : counts)
    (*status.mutable_job_counts())[v1::Job::State_Name(state)] = count;
  return status;
}

absl::StatusOr<v1::ListJobsResponse> Cluster::ListJobs(const v1::ListJobsRequest& request) const {
  v1::ListJobsResponse list;
  const Range numbers =
      jobs_.empty() ? Range() : Range{jobs_.begin()->first, jobs_.rbegin()->first + 1};
  const auto take = [&](int64_t number) {
    const auto found = jobs_.find(number);
    const bool fits = found != jobs_.end() && Fits(request, found->second.job());
    if (fits) *list.add_jobs() = Shown(found->second.job());
    return fits;
  };
  DDP_ASSIGN_OR_RETURN(*list.mutable_next_page_token(), FillPage(request, numbers, take));
  return list;
}

absl::StatusOr<v1::ListWorkersResponse> Cluster::ListWorkers(
    const v1::ListWorkersRequest& request) const {
  DDP_ASSIGN_OR_RETURN(const int size, PageSize(request.page_size()));
  std::map<std::string, v1::Worker> candidates;
  for (auto live = by_name_.lower_bound(request.page_token());
       live != by_name_.end() && std::ssize(candidates) <= size; ++live)
    candidates[live->first] = Describe(workers_.at(live->second));
  for (const v1::Worker& worker : lost_) {
    if (worker.name() >= request.page_token()) candidates[worker.name()] = worker;
  }
  v1::ListWorkersResponse list;
  auto next = candidates.begin();
  for (; next != candidates.end() && list.workers_size() < size; ++next)
    *list.add_workers() = std::move(next->second);
  if (next != candidates.end()) list.set_next_page_token(next->first);
  return list;
}

bool Cluster::NeedsUpload(const std::string& id) const {
  return std::any_of(unfinished_.begin(), unfinished_.end(), [&](const Job* run) {
    return run->stored().upload_id() == id || run->stored().checkpoint().artifact() == id;
  });
}

}  // namespace ddp::coordinator
