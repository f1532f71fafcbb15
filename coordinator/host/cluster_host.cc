#include "coordinator/host/cluster_host.h"

#include <spdlog/spdlog.h>

#include "common/base/text.h"

namespace ddp::coordinator {

namespace {

using Duration = std::chrono::duration<Seconds>;

constexpr size_t kMaxEvents = 10'000;
constexpr Seconds kLongestSilence = 10;

}  // namespace

ClusterHost::ClusterHost(Seconds heartbeat_timeout, Retention retention, StateStore store,
                         StoredCluster stored)
    : start_time_(Duration(std::chrono::system_clock::now().time_since_epoch()).count()),
      store_(std::move(store)),
      cluster_(heartbeat_timeout, std::move(stored), Now(), retention) {}

// Setting the system's clock must not look like a silence.
Seconds ClusterHost::Now() const {
  return start_time_ + Duration(std::chrono::steady_clock::now() - started_).count();
}

void ClusterHost::Apply(const std::function<void(Cluster&, EventContext&)>& event) {
  const std::lock_guard lock(mutex_);
  EventContext context = {.now = Now()};
  event(cluster_, context);
  if (const absl::Status stored = store_.Apply(context.effects); !stored.ok()) {
    // Going on would promise what a restart forgets. Training does not need us meanwhile.
    spdlog::error("{}", Printable(stored.message()));
    std::_Exit(1);
  }
  deliver_(context.effects);
  for (const std::string& note : context.effects.notes) spdlog::info("{}", Printable(note));
  for (v1::Event& news : context.effects.events) {
    // A job's timeline repeats what happened to its workers.
    if (news.job_id().empty() || news.kind() > v1::Event::lost) ++event_counts_[news.kind()];
    events_.Add(std::move(news), kMaxEvents);
  }
  if (context.effects.jobs_changed) jobs_changed_.notify_all();
}

absl::StatusOr<v1::StoredJob> ClusterHost::FindJob(const std::string& id) {
  const std::lock_guard lock(mutex_);
  DDP_ASSIGN_OR_RETURN(const Job* run, cluster_.Find(id));
  return run->stored();
}

absl::StatusOr<v1::ClusterStatus> ClusterHost::GetClusterStatus(
    const v1::GetClusterStatusRequest& /*request*/) {
  return Status();
}

absl::StatusOr<v1::Job> ClusterHost::GetJob(const v1::GetJobRequest& request) {
  DDP_ASSIGN_OR_RETURN(const v1::StoredJob row, FindJob(request.id()));
  return Shown(row.job());
}

absl::StatusOr<v1::ListJobsResponse> ClusterHost::ListJobs(const v1::ListJobsRequest& request) {
  const std::lock_guard lock(mutex_);
  return cluster_.ListJobs(request);
}

absl::StatusOr<v1::ListWorkersResponse> ClusterHost::ListWorkers(
    const v1::ListWorkersRequest& request) {
  const std::lock_guard lock(mutex_);
  return cluster_.ListWorkers(request);
}

absl::Status ClusterHost::ReadHistory(const std::string& id,
                                      const std::function<absl::Status(const JobHistory&)>& read) {
  DDP_ASSIGN_OR_RETURN(const Job* run, cluster_.Find(id));
  if (!run->record().archived()) return read(run->record().history());
  DDP_ASSIGN_OR_RETURN(const JobHistory history, store_.LoadHistory(run->job().id()));
  return read(history);
}

template <typename Response, typename Request, typename Item>
absl::StatusOr<Response> ClusterHost::PageOf(
    const std::string& id, const Request& request, Tail<Item> JobHistory::*part,
    google::protobuf::RepeatedPtrField<Item>* (Response::*items)()) {
  Response page;
  const auto read = [&](const JobHistory& history) {
    DDP_ASSIGN_OR_RETURN(*page.mutable_next_page_token(),
                         (history.*part).Page(request, *(page.*items)()));
    return absl::OkStatus();
  };
  const std::lock_guard lock(mutex_);
  DDP_RETURN_IF_ERROR(ReadHistory(id, read));
  return page;
}

absl::StatusOr<v1::ListMetricsResponse> ClusterHost::ListMetrics(
    const v1::JobPageRequest& request) {
  v1::ListMetricsResponse page;
  const auto read = [&](const JobHistory& history) {
    *page.mutable_validations() = history.validations.evaluations();
    DDP_ASSIGN_OR_RETURN(*page.mutable_next_page_token(),
                         history.points.Page(request, *page.mutable_points()));
    return absl::OkStatus();
  };
  const std::lock_guard lock(mutex_);
  DDP_RETURN_IF_ERROR(ReadHistory(request.id(), read));
  return page;
}

absl::StatusOr<v1::ListLogResponse> ClusterHost::ListLog(const v1::JobPageRequest& request) {
  return PageOf<v1::ListLogResponse>(request.id(), request, &JobHistory::log,
                                     &v1::ListLogResponse::mutable_lines);
}

absl::StatusOr<v1::ListEventsResponse> ClusterHost::ListEvents(
    const v1::ListEventsRequest& request) {
  using Response = v1::ListEventsResponse;
  if (!request.job_id().empty())
    return PageOf<Response>(request.job_id(), request, &JobHistory::events,
                            &Response::mutable_events);
  Response page;
  const std::lock_guard lock(mutex_);
  DDP_ASSIGN_OR_RETURN(*page.mutable_next_page_token(),
                       events_.Page(request, *page.mutable_events()));
  return page;
}

std::map<v1::Event::Kind, int64_t> ClusterHost::EventCounts() {
  const std::lock_guard lock(mutex_);
  return event_counts_;
}

bool ClusterHost::IsTicking() {
  const std::lock_guard lock(mutex_);
  return Now() - cluster_.last_tick() < kLongestSilence;
}

absl::Status ClusterHost::SaveToken(const v1::StoredToken& token) {
  const std::lock_guard lock(mutex_);
  return store_.SaveToken(token);
}

absl::StatusOr<v1::JobUpdate> ClusterHost::AwaitUpdate(const std::string& id, Cursor& cursor,
                                                       std::chrono::milliseconds patience) {
  std::unique_lock lock(mutex_);
  absl::StatusOr<const Job*> run;
  const bool news = jobs_changed_.wait_for(lock, patience, [&] {
    run = cluster_.Find(id);
    return !run.ok() || (*run)->record().revision() != cursor.revision;
  });
  DDP_RETURN_IF_ERROR(run.status());
  v1::JobUpdate update;
  if (!news) return update;
  *update.mutable_job() = Shown((*run)->job());
  cursor.revision = (*run)->record().revision();
  DDP_RETURN_IF_ERROR(ReadHistory(id, [&](const JobHistory& history) {
    history.ReadLog(cursor.next_line, update);
    return absl::OkStatus();
  }));
  return update;
}

}  // namespace ddp::coordinator
