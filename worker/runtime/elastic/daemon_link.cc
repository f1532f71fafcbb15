#include "worker/runtime/elastic/daemon_link.h"

#include <thread>

#include "worker/runtime/comm/host_process_group.h"

namespace ddp::runtime {

void DaemonLink::StartHeartbeat() {
  std::thread([this] {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds(100))) Report({});
  }).detach();
}

absl::StatusOr<v1::Prepare> DaemonLink::AwaitJob() {
  v1::TrainerCommand command;
  if (socket_.Receive(command) && command.has_prepare()) return command.prepare();
  return BadInput("no worker daemon sent a job");
}

v1::Stop DaemonLink::Listen() {
  for (v1::TrainerCommand command; socket_.Receive(command);) {
    if (command.has_stop() && !command.stop().save() && !command.stop().hand_over())
      return command.stop();
    std::unique_lock lock(mutex_);
    delivered_.notify_all();
    if (command.has_letter()) {
      messages_[command.letter().peer()].push_back(command.letter().content());
    } else if (command.stop().hand_over()) {
      notice_ = command.stop();
    } else if (!waiting_order_ || !waiting_order_->has_stop()) {
      messages_.clear();
      waiting_order_ = command;
      const std::stop_source superseded = current_order_;
      lock.unlock();
      superseded.request_stop();
    }
  }
  return {};
}

DaemonLink::Order DaemonLink::NextOrder() {
  std::unique_lock lock(mutex_);
  delivered_.wait(lock, [&] { return waiting_order_.has_value(); });
  current_order_ = {};
  generation_ = waiting_order_->assignment().generation();
  return {*std::exchange(waiting_order_, std::nullopt), current_order_.get_token()};
}

absl::StatusOr<std::unique_ptr<ProcessGroup>> DaemonLink::Connect(const Order& order) {
  const v1::Assignment& assignment = order.command.assignment();
  const int64_t first = assignment.host_first_rank();
  return JoinHostProcessGroup({assignment.rank(),
                               assignment.world_size(),
                               {first, first + assignment.host_size()},
                               assignment.address(),
                               this,
                               order.over});
}

std::optional<v1::Stop> DaemonLink::Notice() {
  const std::lock_guard lock(mutex_);
  return notice_;
}

void DaemonLink::Send(int peer, const std::string& content) {
  v1::TrainerEvent event;
  event.set_generation(generation_);
  event.mutable_letter()->set_peer(peer);
  event.mutable_letter()->set_content(content);
  Report(event);
}

absl::StatusOr<std::string> DaemonLink::Receive(int peer) {
  std::unique_lock lock(mutex_);
  delivered_.wait(lock, [&] { return waiting_order_ || !messages_[peer].empty(); });
  if (waiting_order_) return GenerationOver();
  std::string content = std::move(messages_[peer].front());
  messages_[peer].pop_front();
  return content;
}

}  // namespace ddp::runtime
