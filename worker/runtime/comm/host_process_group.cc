#include "worker/runtime/comm/host_process_group.h"

#include <algorithm>
#include <future>

#include "worker/runtime/comm/shm/shm_transport.h"
#include "worker/runtime/comm/tcp/tcp_transport.h"

namespace ddp::runtime {
namespace {

class HostProcessGroup : public ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;

  absl::Status Connect(const Membership& membership) {
    if (host_ranks().size() > 1) {
      DDP_ASSIGN_OR_RETURN(neighbours_, ShmTransport::Join(membership));
    }
    if (!is_on_one_host()) {
      DDP_ASSIGN_OR_RETURN(remote_, TcpTransport::Join(membership));
    }
    return absl::OkStatus();
  }

  absl::Status Exchange(std::span<const PeerBuffer> sends,
                        std::span<const PeerBuffer> receives) override {
    const auto any = [&](bool near) {
      const auto fits = [&](const PeerBuffer& one) {
        return host_ranks().contains(one.peer) == near;
      };
      return std::ranges::any_of(sends, fits) || std::ranges::any_of(receives, fits);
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

  std::string Describe() const override {
    if (neighbours_) return remote_ ? "shared memory + tcp" : "shared memory";
    return remote_ ? "tcp" : "none";
  }

 private:
  std::unique_ptr<ShmTransport> neighbours_;
  std::unique_ptr<TcpTransport> remote_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ProcessGroup>> JoinHostProcessGroup(const Membership& membership) {
  auto group = std::make_unique<HostProcessGroup>(membership);
  DDP_RETURN_IF_ERROR(group->Connect(membership));
  return group;
}

}  // namespace ddp::runtime
