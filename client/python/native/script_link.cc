#include "client/python/native/script_link.h"

#include <thread>

#include "common/os/unix_socket.h"

namespace ddp {

absl::StatusOr<ScriptLink*> ScriptLink::Connect(const std::string& name) {
  constexpr auto kHeartbeatInterval = std::chrono::milliseconds(100);
  std::unique_ptr<ScriptLink> link(new ScriptLink(ConnectToName(name)));
  const absl::StatusOr<v1::Prepare> job = link->daemon_.AwaitJob();
  if (!job.ok()) {
    return BadInput(
        "the worker did not accept this ddpctl.Job. A command may create only one, in "
        "one process. Run each job with a command of its own.");
  }
  link->job_ = *job;
  DaemonLink& daemon = link->daemon_;
  std::thread([&daemon] { daemon.Listen(); }).detach();
  std::thread([&daemon, kHeartbeatInterval] {
    for (;; std::this_thread::sleep_for(kHeartbeatInterval)) daemon.Report({});
  }).detach();
  return link.release();
}

const v1::TrainerCommand& ScriptLink::NextOrder() {
  group_ = nullptr;
  order_ = daemon_.NextOrder();
  return order_.command;
}

absl::StatusOr<std::string> ScriptLink::Join() {
  DDP_ASSIGN_OR_RETURN(group_, HostProcessGroup::Join(daemon_.MembershipFor(order_)));
  return group_->Describe();
}

Party ScriptLink::PartyOf(std::vector<int> ranks) {
  return {std::move(ranks), order_.command.assignment().rank(),
          [this](std::span<const PeerBuffer> sends, std::span<const PeerBuffer> receives) {
            absl::Status status = group_ ? group_->Exchange(sends, receives) : GenerationOver();
            if (!status.ok()) group_ = nullptr;
            return status;
          }};
}

// Within a host a chunk should stay in the cache; between hosts it should outweigh a round trip.
int64_t ScriptLink::chunk() const {
  const v1::Assignment& assignment = order_.command.assignment();
  return assignment.host_size() == assignment.world_size()
             ? 1 << 15
             : std::max((1 << 21) / assignment.world_size(), 1 << 12);
}

}  // namespace ddp
