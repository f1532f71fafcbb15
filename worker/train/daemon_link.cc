#include "worker/train/daemon_link.h"

namespace ddp {

absl::StatusOr<v1::Assignment> DaemonLink::AwaitAssignment() {
  v1::TrainerCommand command;
  if (socket_.Receive(command) && command.has_start()) return command.start();
  return BadInput("no worker daemon sent an assignment");
}

v1::Stop DaemonLink::DeliverUntilStop() {
  for (v1::TrainerCommand command; socket_.Receive(command);) {
    if (command.has_stop()) return command.stop();
    if (!command.has_letter()) continue;
    const std::lock_guard lock(mutex_);
    letters_[command.letter().peer()].push_back(command.letter().content());
    delivered_.notify_all();
  }
  v1::Stop stop;
  stop.set_outcome(v1::Job::failed);
  stop.set_reason("the worker daemon went away");
  return stop;
}

void DaemonLink::Send(int peer, const std::string& content) {
  v1::TrainerEvent event;
  event.mutable_letter()->set_peer(peer);
  event.mutable_letter()->set_content(content);
  Report(event);
}

// If the peer is dead, the coordinator stops this trainer.
absl::StatusOr<std::string> DaemonLink::Receive(int peer) {
  std::unique_lock lock(mutex_);
  std::deque<std::string>& queue = letters_[peer];
  delivered_.wait(lock, [&] { return !queue.empty(); });
  std::string content = std::move(queue.front());
  queue.pop_front();
  return content;
}

}  // namespace ddp
