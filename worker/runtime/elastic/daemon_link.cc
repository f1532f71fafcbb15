#include "worker/runtime/elastic/daemon_link.h"

#include <thread>

#include "common/base/text.h"
#include "common/os/signals.h"
#include "worker/runtime/comm/host_process_group.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::runtime {

namespace {

// It leaves time to act within the heartbeat timeout, and for a probe that is sent every second.
double CutSeconds(const v1::Assignment& assignment) {
  const double timeout = assignment.heartbeat_timeout_seconds();
  return timeout == 0 ? Membership().cut_seconds : std::max(timeout / 2, 1.5);
}

}  // namespace

void DaemonLink::StartHeartbeat(pid_t master) {
  constexpr int kBeatsBetweenNews = 3;
  DivertForeignSigterm(master);
  std::thread([this, master] {
    for (int64_t beat = 0;; ++beat) {
      DivertForeignSigterm(master);
      v1::TrainerEvent event;
      if (TakeForeignSigterm()) {
        event.set_terminated(true);
      } else if (beat % kBeatsBetweenNews == 0 && TakeProgress()) {
        event.set_moved(true);
      }
      Report(event);
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }).detach();
}

void DaemonLink::ReportWhereabouts() {
  const Whereabouts found = FindWhereabouts();
  v1::TrainerEvent event;
  v1::Stack& stack = *event.mutable_stacks()->add_stacks();
  stack.set_place(found.place);
  stack.set_text(found.text);
  stack.set_waits(found.waits);
  stack.set_may_take_long(found.may_take_long);
  Report(event);
}

absl::StatusOr<v1::Prepare> DaemonLink::AwaitJob() {
  v1::TrainerCommand command;
  const Doing doing("waiting for its worker to fetch the job's files", -1, Doing::kLongWork);
  while (socket_.Receive(command) && command.has_where()) ReportWhereabouts();
  if (command.has_prepare()) return command.prepare();
  return BadInput("no worker daemon sent a job");
}

v1::Stop DaemonLink::Listen() {
  for (v1::TrainerCommand command; socket_.Receive(command);) {
    if (command.has_stop() && !command.stop().save() && !command.stop().hand_over())
      return command.stop();
    std::unique_lock lock(mutex_);
    delivered_.notify_all();
    if (command.has_where()) {
      ReportWhereabouts();
    } else if (command.has_checkpoint_folder()) {
      checkpoint_folder_ = command.checkpoint_folder();
    } else if (command.has_letter()) {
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
  const Doing doing("waiting for the coordinator", -1, Doing::kWaitForRanks);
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
                               order.over,
                               CutSeconds(assignment)});
}

std::optional<v1::Stop> DaemonLink::Notice() {
  const std::lock_guard lock(mutex_);
  return notice_;
}

void DaemonLink::Refuse(const std::string& why) {
  v1::TrainerEvent event;
  event.set_refusal(Printable(why));
  const std::lock_guard lock(mutex_);
  notice_.reset();
  Report(event);
}

absl::StatusOr<std::string> DaemonLink::FetchCheckpoint() {
  const Doing doing("fetching the job's checkpoint from the coordinator", -1, Doing::kLongWork);
  v1::TrainerEvent event;
  event.set_wants_checkpoint(true);
  std::unique_lock lock(mutex_);
  checkpoint_folder_.reset();
  Report(event);
  delivered_.wait(lock, [this] { return waiting_order_ || checkpoint_folder_; });
  if (waiting_order_) return GenerationOver();
  return checkpoint_folder_.value_or("");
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
