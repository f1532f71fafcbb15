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

// Who submits a job. On a cluster without tokens, that is an admin without a name.
struct Submitter {
  std::string name;
  bool is_admin = true;
  std::optional<int> max_priority;
  std::optional<int> max_workers;
};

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

  // These are in cluster_requests.cc.
  // `folder_id` is the artifact in which the caller has stored the request's folder.
  absl::StatusOr<v1::Job> Submit(const v1::SubmitJobRequest& request, EventContext& context,
                                 const Submitter& owner = {}, const std::string& folder_id = "");
  absl::StatusOr<v1::Job> Cancel(const std::string& id, EventContext& context,
                                 bool interrupt = false);
  absl::StatusOr<v1::Job> Scale(const std::string& id, const v1::WorkerRange& workers,
                                EventContext& context, bool force = false);
  absl::StatusOr<v1::Job> SetPaused(const std::string& id, bool paused, EventContext& context,
                                    bool force = false);
  absl::StatusOr<v1::Job> Migrate(const std::string& id, EventContext& context, bool force = false);
  absl::StatusOr<v1::Worker> Drain(const std::string& name, bool undo, EventContext& context,
                                   bool force = false);
  // The answers come to Job::Stacks.
  absl::StatusOr<v1::Job> AskWhere(const std::string& id, EventContext& context);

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
    Job* job = nullptr;
    bool leaving = false;
    std::string refusal;
    std::optional<v1::GpuHealth> gpu_health;
  };

  v1::Worker Describe(const Worker& worker) const;
  bool IsUsable(const Worker& worker) const {
    return !worker.leaving && !cordoned_.contains(worker.info.hello.name());
  }

  absl::Status Admit(ConnectionId connection, const v1::Hello& hello, EventContext& context);
  void OnReport(Worker& worker, const v1::Report& report, EventContext& context);
  void Drop(ConnectionId connection, const std::string& how, EventContext& context,
            bool may_return = false);
  void Cordon(Worker& worker, v1::Worker::State state, bool force, EventContext& context);
  void Uncordon(const std::string& name, EventContext& context);
  // Whether the coordinator's own suspension may be why a stream ends.
  bool WasSuspended(Seconds now) const;
  absl::Status InheritCheckpoint(v1::StoredJob& row) const;
  void LimitLogs();
  absl::Status CheckRoomFor(const v1::JobSpec& spec) const;
  absl::StatusOr<Job*> FindUnfinished(const std::string& id);
  // Ends every event that changed who could run what.
  void Reschedule(EventContext& context);
  void Reconcile(EventContext& context);
  void ForgetOldJobs(EventContext& context);

  const Seconds heartbeat_timeout_;
  const Retention retention_;
  Seconds last_tick_ = 0;
  std::optional<Seconds> woke_at_;
  Seconds last_sweep_ = 0;
  std::map<ConnectionId, Worker> workers_;
  std::map<std::string, ConnectionId> by_name_;
  std::map<std::string, v1::Worker::State> cordoned_;
  std::deque<v1::Worker> lost_;
  std::map<int64_t, Job> jobs_;
  std::vector<Job*> unfinished_;  // Oldest first.
  bool newcomers_ = false;        // Workers that the scheduler has not seen yet.
  Seconds last_schedule_ = 0;
  std::map<std::string, Seconds> last_served_;  // By owner.
};

}  // namespace ddp::coordinator
