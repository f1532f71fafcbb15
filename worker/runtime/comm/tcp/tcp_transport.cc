#include "worker/runtime/comm/tcp/tcp_transport.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <climits>

#include "common/base/stopwatch.h"
#include "worker/runtime/comm/tcp/tcp_links.h"

namespace ddp::runtime {
namespace {

constexpr int kLookMilliseconds = 200;
// A reply often comes sooner than a sleeping core wakes.
constexpr double kSpinSeconds = 200e-6;

}  // namespace

absl::StatusOr<std::unique_ptr<TcpTransport>> TcpTransport::Join(const Membership& membership) {
  auto transport = std::make_unique<TcpTransport>();
  DDP_ASSIGN_OR_RETURN(transport->links_, ConnectToOtherHosts(membership));
  transport->over_ = membership.over;
  transport->cut_seconds_ = membership.cut_seconds;
  transport->alarm_ = UniqueFd(eventfd(0, EFD_CLOEXEC));
  transport->lanes_.resize(2 * transport->links_.size());
  return transport;
}

absl::Status TcpTransport::Exchange(std::span<const PeerBuffer> sends,
                                    std::span<const PeerBuffer> receives) {
  for (Lane& lane : lanes_) lane.parts.clear(), lane.next = 0;
  for (const bool sending : {false, true}) {
    for (const auto& [peer, data] : sending ? sends : receives) {
      if (links_[peer].valid() && !data.empty())
        lanes_[2 * peer + (sending ? 1 : 0)].parts.push_back({data.data(), data.size_bytes()});
    }
  }
  const std::stop_callback wake(over_, [this] { eventfd_write(alarm_.get(), 1); });
  std::optional<int> suspect;
  for (Stopwatch idle;;) {
    waiting_.assign(1, {alarm_.get(), POLLIN});
    bool moved = false;
    for (size_t i = lanes_.size(); i-- > 0;) {
      if (lanes_[i].next == lanes_[i].parts.size()) continue;
      const bool sending = i % 2 == 1;
      DDP_ASSIGN_OR_RETURN(const bool some, Advance(i / 2, sending));
      moved |= some;
      if (lanes_[i].next < lanes_[i].parts.size())
        waiting_.push_back({links_[i / 2].get(), static_cast<short>(sending ? POLLOUT : POLLIN)});
    }
    if (waiting_.size() == 1) return absl::OkStatus();
    if (over_.stop_requested()) return GenerationOver();
    if (moved) {
      idle = {};
    } else if (idle.Seconds() < kSpinSeconds) {
      sched_yield();
    } else if (poll(waiting_.data(), waiting_.size(), kLookMilliseconds) == 0) {
      // At the first look, an acknowledgement may be on its way.
      const std::optional<int> earlier = std::exchange(suspect, FindSilentPeer());
      if (suspect && suspect == earlier) return CutOff(*suspect);
    }
  }
}

std::optional<int> TcpTransport::FindSilentPeer() const {
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    if (links_[peer].valid() && IsUnacknowledged(links_[peer], cut_seconds_)) return peer;
  }
  return std::nullopt;
}

absl::StatusOr<bool> TcpTransport::Advance(size_t peer, bool sending) {
  Lane& lane = lanes_[2 * peer + (sending ? 1 : 0)];
  msghdr message = {.msg_iov = &lane.parts[lane.next],
                    .msg_iovlen = std::min<size_t>(lane.parts.size() - lane.next, IOV_MAX)};
  const int link = links_[peer].get();
  const ssize_t count =
      sending ? sendmsg(link, &message, MSG_NOSIGNAL) : recvmsg(link, &message, 0);
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (count == 0) return PeerLost(absl::StrCat("rank ", peer, " hung up"));
  if (count < 0) return ErrorOfLink(static_cast<int>(peer));
  for (size_t left = count; left > 0;) {
    iovec& part = lane.parts[lane.next];
    const size_t taken = std::min(left, part.iov_len);
    part = {static_cast<char*>(part.iov_base) + taken, part.iov_len - taken};
    left -= taken;
    if (part.iov_len == 0) ++lane.next;
  }
  return true;
}

}  // namespace ddp::runtime
