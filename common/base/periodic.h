#pragma once

#include <functional>
#include <thread>

#include <absl/synchronization/notification.h>

namespace ddp {

// Calls `action` at once and then at intervals, on its own thread, until it is destroyed.
class Periodic {
 public:
  Periodic(absl::Duration interval, std::function<void()> action)
      : thread_([this, interval, action = std::move(action)] {
          do {
            action();
          } while (!ended_.WaitForNotificationWithTimeout(interval));
        }) {}
  ~Periodic() {
    ended_.Notify();
    thread_.join();
  }

 private:
  absl::Notification ended_;
  std::thread thread_;
};

}  // namespace ddp
