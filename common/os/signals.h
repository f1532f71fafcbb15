#pragma once

#include <atomic>
#include <functional>
#include <thread>

namespace ddp {

// Holds back SIGINT, SIGTERM and SIGHUP for a StopSignals, and ignores SIGPIPE.
// Call it before any thread starts.
void BlockStopSignals();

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
