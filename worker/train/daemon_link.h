#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "common/message_socket.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/collective/membership.h"

namespace ddp {

// A trainer's line to its daemon, and through it to the coordinator and the other ranks.
// Thread-safe.
class DaemonLink : public Mailbox {
 public:
  explicit DaemonLink(UniqueFd socket) : socket_(std::move(socket)) {}

  absl::StatusOr<v1::Assignment> AwaitAssignment();

  // Delivers letters until the trainer should stop. Call it after AwaitAssignment.
  v1::Stop DeliverUntilStop();

  void Report(const v1::TrainerEvent& event) { socket_.Send(event); }

  void Send(int peer, const std::string& content) override;
  absl::StatusOr<std::string> Receive(int peer) override;

 private:
  MessageSocket socket_;
  std::mutex mutex_;
  std::condition_variable delivered_;
  std::map<int, std::deque<std::string>> letters_;
};

}  // namespace ddp
