#include "worker/collective/host_group.h"

#include <algorithm>
#include <future>

#include "worker/collective/shm_transport.h"
#include "worker/collective/tcp_transport.h"

namespace ddp {

HostGroup::~HostGroup() = default;

absl::StatusOr<std::unique_ptr<HostGroup>> HostGroup::Join(const Membership& membership) {
  auto group = std::make_unique<HostGroup>();
  group->host_ranks_ = membership.host_ranks;
  if (membership.host_ranks.size() > 1) {
    DDP_ASSIGN_OR_RETURN(group->neighbours_, ShmTransport::Join(membership));
  }
  if (membership.host_ranks.size() < membership.size) {
    DDP_ASSIGN_OR_RETURN(group->remote_, TcpTransport::Join(membership));
  }
  return group;
}

absl::Status HostGroup::Exchange(std::span<const HostTransfer> sends,
                                 std::span<const HostTransfer> receives) {
  const auto any = [&](bool near) {
    const auto fits = [&](const HostTransfer& one) {
      return host_ranks_.contains(one.peer) == near;
    };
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

std::string HostGroup::Describe() const {
  if (neighbours_) return remote_ ? "shared memory + tcp" : "shared memory";
  return remote_ ? "tcp" : "none";
}

}  // namespace ddp
