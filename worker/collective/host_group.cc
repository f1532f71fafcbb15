#include "worker/collective/host_group.h"

#include "worker/collective/gloo_transport.h"
#include "worker/collective/shm_transport.h"

namespace ddp {

HostGroup::~HostGroup() = default;

absl::StatusOr<std::unique_ptr<HostGroup>> HostGroup::Join(const Membership& membership) {
  auto group = std::make_unique<HostGroup>();
  if (membership.host_ranks.size() > 1) {
    DDP_ASSIGN_OR_RETURN(group->neighbours_, ShmTransport::Join(membership));
  }
  if (membership.host_ranks.size() < membership.size) {
    DDP_ASSIGN_OR_RETURN(group->remote_, GlooTransport::Join(membership));
  }
  return group;
}

absl::Status HostGroup::Exchange(std::span<const HostTransfer> sends,
                                 std::span<const HostTransfer> receives) {
  // Gloo's own thread moves its data while this one serves shared memory.
  if (remote_) DDP_RETURN_IF_ERROR(remote_->Start(sends, receives));
  if (neighbours_) DDP_RETURN_IF_ERROR(neighbours_->Exchange(sends, receives));
  return remote_ ? remote_->Finish() : absl::OkStatus();
}

std::string HostGroup::Describe() const {
  if (neighbours_) return remote_ ? "shared memory + tcp" : "shared memory";
  return remote_ ? "tcp" : "none";
}

}  // namespace ddp
