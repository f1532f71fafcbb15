#pragma once

#include <deque>
#include <map>

#include "common/status.h"
#include "coordinator/job_run.h"

namespace ddp {

// The coordinator's core: membership, health and the queue. It is a pure state machine, without
// threads, sockets or clocks. Each event comes with a Turn, which has the time and takes the
// effects.
class Cluster {
 public:
  explicit Cluster(Seconds heartbeat_timeout) : heartbeat_timeout_(heartbeat_timeout) {}

  void OnMessage(ConnectionId connection, const v1::WorkerMessage& message, Turn& turn);
  void OnDisconnect(ConnectionId connection, Turn& turn);
  // Call it several times a second.
  void OnTick(Turn& turn);

  absl::StatusOr<v1::Job> Submit(v1::JobSpec spec, Turn& turn);
  absl::StatusOr<v1::Job> Cancel(const std::string& id, Turn& turn);

  // Valid until the next event.
  absl::StatusOr<const JobRun*> Find(const std::string& id) const;
  v1::ClusterStatus Status() const;

 private:
  struct Worker {
    Seat seat;
    Seconds last_seen = 0;
    JobRun* job = nullptr;
    int rank = 0;
    std::optional<v1::GpuHealth> gpu_health;
  };

  static v1::Worker Describe(const Worker& worker);

  absl::Status Admit(ConnectionId connection, const v1::Hello& hello, Turn& turn);
  void OnReport(Worker& worker, const v1::Report& report, Turn& turn);
  void Drop(ConnectionId connection, const std::string& how, Turn& turn);
  void StartJobs(Turn& turn);
  void ForgetOldJobs();

  const Seconds heartbeat_timeout_;
  Seconds last_tick_ = 0;
  std::map<ConnectionId, Worker> workers_;
  std::map<std::string, ConnectionId> by_name_;
  std::deque<v1::Worker> lost_;
  std::map<int64_t, JobRun> jobs_;
  std::vector<JobRun*> queue_;
  int64_t last_job_number_ = 0;
};

}  // namespace ddp
