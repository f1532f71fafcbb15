#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "common/net/message_socket.h"
#include "worker/runtime/elastic/supervisor_link.h"

namespace ddp::runtime {

// A trainer's line to its daemon, and through it to the coordinator and the other ranks.
// Thread-safe.
class DaemonLink : public SupervisorLink, private Mailbox {
 public:
  explicit DaemonLink(UniqueFd socket) : socket_(std::move(socket)) {}

  // Tells the daemon that this process is alive, until it ends. The link must last as long. A
  // SIGTERM that is not `master`'s then asks for a clean leave.
  void StartHeartbeat(pid_t master);
  absl::StatusOr<v1::Prepare> AwaitJob();
  // Delivers orders and the peers' messages. Returns a stop that cannot wait for the training
  // thread.
  v1::Stop Listen();

  Order NextOrder() override;
  absl::StatusOr<std::unique_ptr<ProcessGroup>> Connect(const Order& order) override;
  std::optional<v1::Stop> Notice() override;
  void Refuse(const std::string& why) override;
  absl::StatusOr<std::string> FetchCheckpoint() override;
  void Report(const v1::TrainerEvent& event) override { socket_.Send(event); }

 private:
  void ReportWhereabouts();
  void Send(int peer, const std::string& content) override;
  absl::StatusOr<std::string> Receive(int peer) override;

  MessageSocket socket_;
  std::mutex mutex_;
  std::condition_variable delivered_;
  std::optional<v1::TrainerCommand> waiting_order_;
  std::optional<v1::Stop> notice_;
  std::optional<std::string> checkpoint_folder_;
  std::stop_source current_order_;
  int64_t generation_ = 0;
  // Of the latest assignment, which need not be the one that is being served.
  std::map<int, std::deque<std::string>> messages_;
};

}  // namespace ddp::runtime
