#include "worker/runtime/comm/host_process_group.h"

#include <algorithm>
#include <future>

#include "worker/runtime/comm/shm/shm_transport.h"
#include "worker/runtime/comm/tcp/tcp_transport.h"

namespace ddp::runtime {

HostProcessGroup::~HostProcessGroup() = default;

absl::StatusOr<std::unique_ptr<HostProcessGroup>> HostProcessGroup::Join(
    const Membership& membership) {
  auto group = std::make_unique<HostProcessGroup>();
  group->host_ranks_ = membership.host_ranks;
  if (membership.host_ranks.size() > 1) {
    DDP_ASSIGN_OR_RETURN(group->neighbours_, ShmTransport::Join(membership));
  }
  if (membership.host_ranks.size() < membership.size) {
    DDP_ASSIGN_OR_RETURN(group->remote_, TcpTransport::Join(membership));
  }
  return group;
}

absl::Status HostProcessGroup::Exchange(std::span<const PeerBuffer> sends,
                                        std::span<const PeerBuffer> receives) {
  const auto any = [&](bool near) {
    const auto fits = [&](const PeerBuffer& one) { return host_ranks_.contains(one.peer) == near; };
    return std::any_of(sends.begin(), sends.end(), fits) ||
           std::any_of(receives.begin(), receives.end(), fits);
  };
  if (!remote_ || !any(false))
    return neighbours_ ? neighbours_->Exchange(sends, receives) : absl::OkStatus();
  if (!any(true)) return remote_->Exchange(sends, receives);
  // A neighbour may wait for a remote rank that waits for us, so both kinds must move at once.
  auto far = std::async(std::launch::async, [&] { return remote_->Exchange(sends, receives); });
  absl::Status status = neighbours_->Exchange(sends, receives);
  status.Update(far.get());
  return status;
}

std::string HostProcessGroup::Describe() const {
  if (neighbours_) return remote_ ? "shared memory + tcp" : "shared memory";
  return remote_ ? "tcp" : "none";
}

}  // namespace ddp::runtime
