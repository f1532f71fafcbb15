#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "coordinator/store/state_store.h"

namespace ddp::coordinator {

// Puts the Cluster behind a lock, and gives it a clock and a way to reach workers. Thread-safe.
class ClusterHost {
 public:
  using Deliver = std::function<void(Effects&)>;

  ClusterHost(Seconds heartbeat_timeout, Retention retention, StateStore store,
              StoredCluster stored);

  // `deliver` is called under the lock, so workers get their messages in the order of events.
  void SetDelivery(Deliver deliver) { deliver_ = std::move(deliver); }

  // Calls event(cluster, turn), and carries out its effects.
  void Apply(const std::function<void(Cluster&, EventContext&)>& event);

  template <typename Query>
  auto Ask(const Query& query) {
    const std::lock_guard lock(mutex_);
    return query(std::as_const(cluster_));
  }
  v1::ClusterStatus Status() { return Ask(std::mem_fn(&Cluster::Status)); }

  // Without its history.
  absl::StatusOr<v1::StoredJob> FindJob(const std::string& id);

  // The RPCs of these names, for HTTP too.
  absl::StatusOr<v1::ClusterStatus> GetClusterStatus(const v1::GetClusterStatusRequest& request);
  absl::StatusOr<v1::Job> GetJob(const v1::GetJobRequest& request);
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request);
  absl::StatusOr<v1::ListWorkersResponse> ListWorkers(const v1::ListWorkersRequest& request);
  absl::StatusOr<v1::ListMetricsResponse> ListMetrics(const v1::JobPageRequest& request);
  absl::StatusOr<v1::ListLogResponse> ListLog(const v1::JobPageRequest& request);
  absl::StatusOr<v1::ListEventsResponse> ListEvents(const v1::ListEventsRequest& request);

  struct Cursor {
    int64_t revision = -1;
    int64_t next_line = 0;
  };

  // Waits up to `patience` for the job to differ from `cursor`. Without news, the update has no
  // job.
  absl::StatusOr<v1::JobUpdate> AwaitUpdate(const std::string& id, Cursor& cursor,
                                            std::chrono::milliseconds patience);

  // Since the coordinator started.
  std::map<v1::Event::Kind, int64_t> EventCounts();
  // Whether the thread that serves the workers still runs.
  bool IsTicking();
  absl::Status SaveToken(const v1::StoredToken& token);
  absl::Status BackUp(const std::string& path, const std::function<bool()>& goes_on) {
    return store_.database().CopyTo(path, mutex_, goes_on);
  }
  Seconds Now() const;

 private:
  // Needs the lock.
  absl::Status ReadHistory(const std::string& id,
                           const std::function<absl::Status(const JobHistory&)>& read);
  template <typename Response, typename Request, typename Item>
  absl::StatusOr<Response> PageOf(const std::string& id, const Request& request,
                                  Tail<Item> JobHistory::*part,
                                  google::protobuf::RepeatedPtrField<Item>* (Response::*items)());

  const Seconds start_time_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Deliver deliver_;
  std::mutex mutex_;
  std::condition_variable jobs_changed_;
  StateStore store_;
  Cluster cluster_;
  Tail<v1::Event> events_;
  std::map<v1::Event::Kind, int64_t> event_counts_;
};

}  // namespace ddp::coordinator
