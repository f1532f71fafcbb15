#include "worker/runtime/comm/tcp/tcp_links.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <list>

#include "common/base/digest.h"
#include "common/base/stopwatch.h"

namespace ddp::runtime {
namespace {

constexpr double kConnectSeconds = 30;
constexpr int kTickMilliseconds = 20;
constexpr size_t kMaxStrangers = 256;
constexpr int kSocketType = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

using Secret = std::array<uint64_t, 2>;

// A lower rank mails one to each higher rank, which then calls.
struct Invitation {
  sockaddr_storage address;
  socklen_t address_size;
  Secret password;
  Secret reply;
};

// A connection whose other end has yet to prove itself.
struct Handshake {
  UniqueFd socket;
  int callee = -1;  // -1 for a call that came in.
  bool must_speak = false;
  Secret heard = {};
  size_t heard_bytes = 0;
};

bool IsUnreachable(int error) {
  return error == EHOSTUNREACH || error == ENETUNREACH || error == ETIMEDOUT;
}

// In constant time.
bool Same(const Secret& a, const Secret& b) { return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0; }

bool Say(const UniqueFd& socket, const Secret& secret) {
  return send(socket.get(), secret.data(), sizeof secret, MSG_NOSIGNAL) == sizeof secret;
}

class Connector {
 public:
  explicit Connector(const Membership& membership)
      : membership_(membership),
        invitations_(membership.size),
        links_(membership.size),
        missing_(membership.size - membership.host_ranks.size()) {}

  absl::StatusOr<std::vector<UniqueFd>> Connect() {
    DDP_RETURN_IF_ERROR(Invite());
    for (int peer = 0; peer < membership_.host_ranks.first; ++peer) DDP_RETURN_IF_ERROR(Call(peer));
    for (const Stopwatch watch; missing_ > 0;) {
      if (membership_.over.stop_requested()) return GenerationOver();
      for (const Handshake& one : handshakes_) {  // Its kernel would have answered, however busy.
        if (one.must_speak && watch.Seconds() > membership_.cut_seconds) return CutOff(one.callee);
      }
      if (watch.Seconds() > std::max(kConnectSeconds, 2 * membership_.cut_seconds))
        return PeerLost("it did not connect. Check the firewall between the workers' hosts");
      DDP_RETURN_IF_ERROR(Serve());
    }
    return std::move(links_);
  }

 private:
  absl::Status Invite() {
    const addrinfo hints = {.ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    Invitation own = {.address_size = sizeof(sockaddr_storage)};
    bool listens = getaddrinfo(membership_.address.c_str(), "0", &hints, &found) == 0;
    if (listens) {
      listener_ = UniqueFd(socket(found->ai_family, kSocketType, 0));
      listens = bind(listener_.get(), found->ai_addr, found->ai_addrlen) == 0 &&
                listen(listener_.get(), SOMAXCONN) == 0 &&
                getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&own.address),
                            &own.address_size) == 0;
      freeaddrinfo(found);
    }
    if (!listens) {
      return BadInput(
          "rank ", membership_.rank, " cannot listen on ", membership_.address,
          ". Give its worker --advertise with an address of one of the host's network interfaces.");
    }
    for (auto peer = static_cast<int>(membership_.host_ranks.end); peer < membership_.size;
         ++peer) {
      own.password = {RandomBits(), RandomBits()};
      own.reply = {RandomBits(), RandomBits()};
      invitations_[peer] = own;
      membership_.mailbox->Send(peer, {reinterpret_cast<const char*>(&own), sizeof own});
    }
    return absl::OkStatus();
  }

  absl::Status Call(int peer) {
    DDP_ASSIGN_OR_RETURN(const std::string message, membership_.mailbox->Receive(peer));
    Invitation& theirs = invitations_[peer];
    if (message.size() != sizeof theirs) return PeerLost("it sent a garbled message");
    std::memcpy(&theirs, message.data(), sizeof theirs);
    UniqueFd link(socket(theirs.address.ss_family, kSocketType, 0));
    if (connect(link.get(), reinterpret_cast<sockaddr*>(&theirs.address), theirs.address_size) !=
            0 &&
        errno != EINPROGRESS)
      return ErrorOfLink(peer);
    handshakes_.push_back({std::move(link), peer, true});
    return absl::OkStatus();
  }

  absl::Status Serve() {
    std::vector<pollfd> watched;
    for (const Handshake& one : handshakes_)
      watched.push_back({one.socket.get(), static_cast<short>(one.must_speak ? POLLOUT : POLLIN)});
    watched.push_back({listener_.get(), POLLIN});
    poll(watched.data(), watched.size(), kTickMilliseconds);
    const pollfd* news = watched.data();
    for (Handshake& one : handshakes_) {
      if ((news++)->revents == 0 || Advance(one)) continue;
      if (one.callee >= 0 && IsUnreachable(errno)) return CutOff(one.callee);
      if (one.callee >= 0)
        return PeerLost(
            absl::StrCat("rank ", one.callee, " did not answer, or did not prove itself"));
      one.socket = UniqueFd();
    }
    handshakes_.remove_if([](const Handshake& one) { return !one.socket.valid(); });
    if (news->revents == 0) return absl::OkStatus();
    handshakes_.push_back(
        {UniqueFd(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK))});
    if (handshakes_.size() > kMaxStrangers + membership_.size) {
      handshakes_.erase(std::find_if(handshakes_.begin(), handshakes_.end(),
                                     [](const Handshake& one) { return one.callee < 0; }));
    }
    return absl::OkStatus();
  }

  // Returns false if it failed. One that succeeds loses its socket to `links_`.
  bool Advance(Handshake& one) {
    errno = 0;
    if (std::exchange(one.must_speak, false))
      return Say(one.socket, invitations_[one.callee].password);
    const ssize_t count =
        recv(one.socket.get(), reinterpret_cast<char*>(one.heard.data()) + one.heard_bytes,
             sizeof one.heard - one.heard_bytes, 0);
    if (count <= 0) return false;
    if ((one.heard_bytes += count) < sizeof one.heard) return true;
    if (one.callee >= 0)
      return Same(one.heard, invitations_[one.callee].reply) && Keep(one, one.callee);
    for (auto peer = static_cast<int>(membership_.host_ranks.end); peer < membership_.size;
         ++peer) {
      if (Same(one.heard, invitations_[peer].password) && !links_[peer].valid())
        return Say(one.socket, invitations_[peer].reply) && Keep(one, peer);
    }
    return false;
  }

  bool Keep(Handshake& one, int peer) {
    const int on = 1;
    setsockopt(one.socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    // A probe a second keeps acknowledgements coming on a link that is idle.
    constexpr int kMostProbes = 127;
    setsockopt(one.socket.get(), SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    for (const auto& [option, value] :
         {std::pair(TCP_KEEPIDLE, 1), {TCP_KEEPINTVL, 1}, {TCP_KEEPCNT, kMostProbes}})
      setsockopt(one.socket.get(), IPPROTO_TCP, option, &value, sizeof value);
    links_[peer] = std::move(one.socket);
    --missing_;
    return true;
  }

  const Membership& membership_;
  UniqueFd listener_;
  std::vector<Invitation> invitations_;  // By peer, whichever side wrote it.
  std::list<Handshake> handshakes_;
  std::vector<UniqueFd> links_;
  int64_t missing_;
};

}  // namespace

absl::Status ErrorOfLink(int peer) {
  return IsUnreachable(errno) ? CutOff(peer)
                              : PeerLost(SystemError(absl::StrCat("rank ", peer)).message());
}

// TCP_USER_TIMEOUT would also give up on a peer that is only slow to read.
bool IsUnacknowledged(const UniqueFd& link, double seconds) {
  tcp_info info = {};
  socklen_t size = sizeof info;
  getsockopt(link.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return (info.tcpi_probes > 0 || info.tcpi_retransmits > 0) &&
         std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv) > seconds * 1000;
}

absl::StatusOr<std::vector<UniqueFd>> ConnectToOtherHosts(const Membership& membership) {
  return Connector(membership).Connect();
}

}  // namespace ddp::runtime
