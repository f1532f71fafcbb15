#pragma once

#include <sys/types.h>

#include <atomic>
#include <functional>
#include <thread>

namespace ddp {

// Holds back SIGINT, SIGTERM and SIGHUP for a StopSignals, and ignores SIGPIPE.
// Call it before any thread starts.
void BlockStopSignals();

// Slurm sends SIGTERM to every process of a step, but a trainer must live until it has saved. After
// this call, a SIGTERM acts as before only if it comes from `master` or from this process. Call it
// again to come before a handler that was set meanwhile.
void DivertForeignSigterm(pid_t master);
// Whether another one has come since the previous call.
bool TakeForeignSigterm();

// While it lives, calls `on_signal` on its own thread for each of those signals.
class StopSignals {
 public:
  explicit StopSignals(std::function<void(int signal)> on_signal);
  ~StopSignals();

 private:
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace ddp
