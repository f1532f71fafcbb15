#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "common/net/message_socket.h"
#include "ddp/v1/trainer.pb.h"
#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

// A trainer's line to its daemon, and through it to the coordinator and the other ranks.
// Thread-safe.
class DaemonLink : public Mailbox {
 public:
  // An assignment or a stop, and the token that fires when another has come.
  struct Order {
    v1::TrainerCommand command;
    std::stop_token over;
  };

  explicit DaemonLink(UniqueFd socket) : socket_(std::move(socket)) {}

  absl::StatusOr<v1::Prepare> AwaitJob();

  // Delivers letters and orders. Returns a stop that cannot wait for the training thread.
  v1::Stop Listen();

  // The latest order, once there is a new one. The mailbox then serves that order's generation.
  Order NextOrder();

  Membership MembershipFor(const Order& order);

  void Report(const v1::TrainerEvent& event) { socket_.Send(event); }

  void Send(int peer, const std::string& content) override;
  absl::StatusOr<std::string> Receive(int peer) override;

 private:
  MessageSocket socket_;
  std::mutex mutex_;
  std::condition_variable delivered_;
  std::optional<v1::TrainerCommand> waiting_order_;
  std::stop_source current_order_;
  int64_t generation_ = 0;
  // Of the latest assignment, which need not be the one that is being served.
  std::map<int, std::deque<std::string>> messages_;
};

}  // namespace ddp::runtime
