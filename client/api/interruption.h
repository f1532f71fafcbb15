#pragma once

#include <condition_variable>
#include <mutex>

#include "client/api/coordinator_client.h"
#include "common/os/signals.h"

namespace ddp {

inline constexpr int kSignalExitBase = 128;

// The first stop signal cancels the job. A second one, or one before there is a job, ends this
// process at once; a local cluster dies with it. A cluster's job outlives a dropped terminal.
class Interruption {
 public:
  explicit Interruption(bool is_local) : is_local_(is_local) {}

  int signal() const { return signal_; }

  absl::StatusOr<v1::Job> Submit(const CoordinatorClient& client,
                                 const v1::SubmitJobRequest& request);

 private:
  void OnSignal(int signal);
  void Cancel(int signal);

  const bool is_local_;
  std::atomic<int> signal_ = 0;
  std::mutex mutex_;
  std::condition_variable submitted_;
  std::optional<CoordinatorClient> client_;  // Once a job is on its way.
  std::string job_id_;
  std::jthread cancelling_;
  StopSignals signals_{[this](int signal) { OnSignal(signal); }};
};

}  // namespace ddp
