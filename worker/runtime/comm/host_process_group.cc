#include "worker/runtime/comm/host_process_group.h"

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <future>
#include <mutex>
#include <optional>
#include <thread>

#include "worker/runtime/comm/collectives.h"
#include "worker/runtime/comm/shm/shm_transport.h"
#include "worker/runtime/comm/tcp/tcp_transport.h"
#include "worker/runtime/comm/whereabouts.h"

namespace ddp::runtime {
namespace {

// Runs one task at a time, beside its caller.
class SideThread {
 public:
  ~SideThread() { Post({}); }

  std::future<absl::Status> Start(const std::function<absl::Status()>& work) {
    Task task(work);
    std::future<absl::Status> result = task.get_future();
    Post(std::move(task));
    return result;
  }

 private:
  using Task = std::packaged_task<absl::Status()>;

  void Post(Task task) {
    const std::lock_guard lock(mutex_);
    task_ = std::move(task);
    posted_.notify_one();
  }

  Task Take() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return task_.has_value(); });
    return *std::exchange(task_, std::nullopt);
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::optional<Task> task_;  // An empty task ends the thread.
  std::jthread thread_{[this] {
    for (Task task; (task = Take()).valid();) task();
  }};
};

class HostProcessGroup : public ProcessGroup {
 public:
  using ProcessGroup::ProcessGroup;

  absl::Status Connect(const Membership& membership) {
    if (host_ranks().size() > 1) {
      DDP_ASSIGN_OR_RETURN(neighbours_, ShmTransport::Join(membership));
    }
    if (is_on_one_host()) return absl::OkStatus();
    DDP_ASSIGN_OR_RETURN(remote_, TcpTransport::Join(membership));
    DDP_ASSIGN_OR_RETURN(const std::vector<std::string> firsts,
                         AllGather(*this, AllRanks(), rank() == host_ranks().first ? "first" : ""));
    for (int peer = 1; peer < size(); ++peer)
      hosts_[peer] = firsts[peer].empty() ? hosts_[peer - 1] : peer;
    return absl::OkStatus();
  }

  std::span<std::byte> BoardOf(int peer) const override {
    return neighbours_ ? neighbours_->BoardOf(peer) : std::span<std::byte>();
  }

  absl::Status Exchange(std::span<const PeerBuffer> sends,
                        std::span<const PeerBuffer> receives) override {
    const Doing doing("waiting for other ranks", -1, Doing::kWaitForRanks);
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
    if (!side_) side_.emplace();
    auto far = side_->Start([&] { return remote_->Exchange(sends, receives); });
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
  std::optional<SideThread> side_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ProcessGroup>> JoinHostProcessGroup(const Membership& membership) {
  const Doing doing("connecting to the other ranks", -1, Doing::kWaitForRanks);
  auto group = std::make_unique<HostProcessGroup>(membership);
  DDP_RETURN_IF_ERROR(group->Connect(membership));
  return group;
}

}  // namespace ddp::runtime
