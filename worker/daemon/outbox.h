#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "common/base/stopwatch.h"
#include "ddp/v1/worker.pb.h"

namespace ddp {

// A worker's messages on their way to the coordinator, in order. A job that logs much is slowed to
// the coordinator's pace, but does not wait for one that has stopped reading: its oldest lines are
// then dropped. Thread-safe.
class Outbox {
 public:
  // `write` may block, until the stream has ended.
  explicit Outbox(std::function<void(const v1::WorkerMessage&)> write);

  void Post(v1::WorkerMessage message);
  // Waits until all has been written, for at most that long.
  void Drain(std::chrono::milliseconds patience);

 private:
  void Serve(const std::stop_token& closing);
  void DropOldestNews();

  const std::function<void(const v1::WorkerMessage&)> write_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<v1::WorkerMessage> queue_;
  size_t bytes_ = 0;
  int64_t dropped_lines_ = 0;
  bool writing_ = false;
  Stopwatch since_write_;
  std::jthread thread_;
};

}  // namespace ddp
