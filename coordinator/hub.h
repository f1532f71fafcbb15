#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "coordinator/store.h"

namespace ddp {

// Puts the Cluster behind a lock, and gives it a clock and a way to reach workers. Thread-safe.
class Hub {
 public:
  using Deliver = std::function<void(Effects&)>;

  Hub(Seconds heartbeat_timeout, Store store, StoredCluster stored);

  // `deliver` is called under the lock, so workers get their messages in the order of events.
  void SetDelivery(Deliver deliver) { deliver_ = std::move(deliver); }

  // Calls event(cluster, turn), and carries out its effects.
  void Apply(const std::function<void(Cluster&, Turn&)>& event);

  v1::ClusterStatus Status();

  struct Cursor {
    int64_t revision = -1;
    int64_t next_line = 0;
  };

  // Waits up to `patience` for the job to differ from `cursor`. Without news, the update has no
  // job.
  absl::StatusOr<v1::JobUpdate> AwaitUpdate(const std::string& id, Cursor& cursor,
                                            std::chrono::milliseconds patience);

 private:
  Seconds Now() const;

  const Seconds start_time_;
  const std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  Deliver deliver_;
  std::mutex mutex_;
  std::condition_variable jobs_changed_;
  Store store_;
  Cluster cluster_;
};

}  // namespace ddp
