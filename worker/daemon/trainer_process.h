#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <thread>

#include "common/net/message_socket.h"
#include "common/os/subprocess.h"
#include "ddp/v1/trainer.pb.h"

namespace ddp {

// A running trainer. Its events, its output lines and finally exactly one TrainerExit go to
// `on_event`, on another thread. The exit is reported only when the process is gone.
class TrainerProcess {
 public:
  using Clock = std::chrono::steady_clock;
  using OnEvent = std::function<void(const v1::TrainerEvent&)>;

  // A trainer that is silent for `patience` is killed.
  static absl::StatusOr<std::unique_ptr<TrainerProcess>> Start(
      const std::vector<std::string>& command, const Subprocess::Environment& environment,
      int ruleset, Clock::duration patience, OnEvent on_event);

  TrainerProcess(std::unique_ptr<Subprocess> child, UniqueFd control, UniqueFd output,
                 Clock::duration patience, OnEvent on_event);

  // Waits for the trainer to end; Tell it to stop first.
  ~TrainerProcess();

  // A trainer that ignores a Stop is killed: after a few seconds, or two minutes if it is to save.
  void Tell(const v1::TrainerCommand& command);
  void Kill();

 private:
  void Monitor();
  // Returns why it gave up on the trainer, or "" if the trainer closed its socket.
  std::string Relay(v1::TrainerExit& exit);
  bool RelayOutput();

  const std::unique_ptr<Subprocess> child_;
  MessageSocket control_;
  const UniqueFd output_;
  const Clock::duration patience_;
  const OnEvent on_event_;
  std::atomic<Clock::duration> time_to_stop_{};  // Zero until it is told to.
  std::atomic<bool> is_launcher_ = false;        // It keeps its own, shorter time.
  std::array<int64_t, 2> earlier_kills_ = {};    // The last two readings of OutOfMemoryKills.
  std::string partial_line_;
  std::string last_line_;
  std::thread monitor_;
};

}  // namespace ddp
