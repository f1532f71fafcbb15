#pragma once

#include <unistd.h>

#include <csignal>
#include <mutex>

#include "client/api/coordinator_client.h"
#include "common/os/signals.h"

namespace ddp {

inline constexpr int kSignalExitBase = 128;

// The first stop signal cancels the job. A second one, or one before there is a job, ends this
// process at once; a local cluster dies with it.
class Interruption {
 public:
  int signal() {
    const std::lock_guard lock(mutex_);
    return signal_;
  }

  absl::StatusOr<v1::Job> Submit(const CoordinatorClient& client,
                                 const v1::SubmitJobRequest& request) {
    const std::lock_guard lock(mutex_);
    DDP_ASSIGN_OR_RETURN(v1::Job job, client.Submit(request));
    cancel_ = [client, id = job.id()](int signal) {
      client.Cancel(id, signal == SIGINT).IgnoreError();
    };
    return job;
  }

 private:
  void OnSignal(int signal) {
    const std::lock_guard lock(mutex_);
    if (!cancel_ || signal_ != 0) _exit(kSignalExitBase + signal);
    signal_ = signal;
    cancel_(signal);
  }

  std::mutex mutex_;
  int signal_ = 0;
  std::function<void(int)> cancel_;
  StopSignals signals_{[this](int signal) { OnSignal(signal); }};
};

}  // namespace ddp
