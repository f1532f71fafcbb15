#pragma once

#include <deque>
#include <limits>
#include <map>

#include "common/base/status.h"
#include "coordinator/core/job.h"

namespace ddp::coordinator {

// What a coordinator finds in its database.
struct StoredCluster {
  std::vector<v1::StoredJob> jobs;
  std::map<std::string, v1::Worker::State> cordoned;  // Drained or quarantined, by name.
};

// A job as clients may see it: the values of `env` are often secrets.
v1::Job Shown(v1::Job job);

// How many finished jobs are remembered, and for how long.
struct Retention {
  int64_t jobs = std::numeric_limits<int64_t>::max();
  double days = std::numeric_limits<double>::infinity();
};

// The coordinator's core: membership, health and the queue. It is a pure state machine, without
// threads, sockets or clocks. Each event comes with an EventContext, which has the time and takes
// the effects. What is to be stored must be stored before anything is sent.
class Cluster {
 public:
  Cluster(Seconds heartbeat_timeout, StoredCluster stored, Seconds now, Retention retention = {});

  void OnMessage(ConnectionId connection, const v1::WorkerMessage& message, EventContext& context);
  void OnDisconnect(ConnectionId connection, EventContext& context);
  // Call it several times a second.
  void OnTick(EventContext& context);

  // `folder_id` is the artifact in which the caller has stored the request's folder.
  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request, EventContext& context,
                                 const std::string& owner = "", const std::string& folder_id = "");
  absl::StatusOr<v1::Job> Cancel(const std::string& id, EventContext& context,
                                 bool interrupt = false);
  absl::StatusOr<v1::Job> Scale(const std::string& id, const v1::WorkerRange& workers,
                                EventContext& context);
  absl::StatusOr<v1::Job> SetPaused(const std::string& id, bool paused, EventContext& context);
  absl::StatusOr<v1::Worker> Drain(const std::string& name, bool undo, EventContext& context);

  // These are in cluster_queries.cc. Pointers are valid until the next event.
  absl::StatusOr<const Job*> Find(const std::string& id) const;
  // The job that an earlier copy of this request made, or null.
  const Job* FindRepeated(const v1::SubmitJobRequest& request, const std::string& owner) const;
  v1::ClusterStatus Status() const;
  absl::StatusOr<v1::ListJobsResponse> ListJobs(const v1::ListJobsRequest& request) const;
  absl::StatusOr<v1::ListWorkersResponse> ListWorkers(const v1::ListWorkersRequest& request) const;
  bool NeedsUpload(const std::string& id) const;
  Seconds last_tick() const { return last_tick_; }

 private:
  struct Worker {
    WorkerInfo info;
    Seconds last_seen = 0;
    Job* job = nullptr;
    bool leaving = false;
    std::optional<v1::GpuHealth> gpu_health;
  };

  v1::Worker Describe(const Worker& worker) const;
  bool IsUsable(const Worker& worker) const {
    return !worker.leaving && !cordoned_.contains(worker.info.hello.name());
  }

  absl::Status Admit(ConnectionId connection, const v1::Hello& hello, EventContext& context);
  void OnReport(Worker& worker, const v1::Report& report, EventContext& context);
  void Drop(ConnectionId connection, const std::string& how, EventContext& context);
  void Cordon(Worker& worker, v1::Worker::State state, EventContext& context);
  absl::Status CheckRoomFor(const v1::JobSpec& spec) const;
  absl::StatusOr<Job*> FindUnfinished(const std::string& id);
  // Ends every event that changed who could run what.
  void Reschedule(EventContext& context);
  void Reconcile(EventContext& context);
  void ForgetOldJobs(EventContext& context);

  const Seconds heartbeat_timeout_;
  const Retention retention_;
  Seconds last_tick_ = 0;
  Seconds last_sweep_ = 0;
  std::map<ConnectionId, Worker> workers_;
  std::map<std::string, ConnectionId> by_name_;
  std::map<std::string, v1::Worker::State> cordoned_;
  std::deque<v1::Worker> lost_;
  std::map<int64_t, Job> jobs_;
  std::vector<Job*> unfinished_;  // Oldest first.
  bool newcomers_ = false;        // Workers that the scheduler has not seen yet.
  Seconds last_schedule_ = 0;
};

}  // namespace ddp::coordinator
