#include "worker/runtime/comm/shm/shared_segment.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include <absl/strings/str_format.h>

#include "common/base/digest.h"
#include "common/os/files.h"

namespace ddp::runtime {
namespace {

constexpr int kPatienceSeconds = 30;

// What the first rank mails to the others.
struct SegmentInvitation {
  uint64_t socket_name;
  uint64_t secret;
};

struct SocketName {
  explicit SocketName(uint64_t name) {
    // The zero byte in front makes the name abstract.
    absl::SNPrintF(address.sun_path + 1, sizeof address.sun_path - 1, "ddp-%016x", name);
  }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address); }

  sockaddr_un address = {.sun_family = AF_UNIX};
};

// One byte, with room for one descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec part = {&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  msghdr header = {
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

UniqueFd Impatient(int socket) {
  const timeval patience = {.tv_sec = kPatienceSeconds};
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  return UniqueFd(socket);
}

bool Admit(const UniqueFd& guest, uint64_t secret, int segment) {
  uint64_t shown = 0;
  if (recv(guest.get(), &shown, sizeof shown, 0) != sizeof shown || shown != secret) return false;
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof segment);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &segment, sizeof segment);
  return sendmsg(guest.get(), &message.header, MSG_NOSIGNAL) == 1;
}

absl::StatusOr<UniqueFd> Offer(const Membership& membership, int64_t bytes) {
  UniqueFd segment(memfd_create("ddp-sum", MFD_CLOEXEC));
  const UniqueFd listener = Impatient(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  const SegmentInvitation invitation = {RandomBits(), RandomBits()};
  const SocketName name(invitation.socket_name);
  if (!segment.valid() || ftruncate(segment.get(), bytes) != 0 ||
      bind(listener.get(), name.get(), sizeof name.address) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return SystemError("cannot create shared memory");
  }
  for (int peer = membership.rank + 1; peer < membership.host_ranks.end; ++peer) {
    membership.mailbox->Send(peer, {reinterpret_cast<const char*>(&invitation), sizeof invitation});
  }
  const std::stop_callback give_up(membership.over, [&] { shutdown(listener.get(), SHUT_RDWR); });
  for (int64_t missing = membership.host_ranks.size() - 1; missing > 0;) {
    const UniqueFd guest = Impatient(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!guest.valid() && errno != EINTR) return PeerLost("it did not come for shared memory");
    const std::stop_callback dismiss(membership.over, [&] { shutdown(guest.get(), SHUT_RDWR); });
    if (Admit(guest, invitation.secret, segment.get())) --missing;
  }
  return segment;
}

absl::StatusOr<UniqueFd> Collect(const Membership& membership) {
  DDP_ASSIGN_OR_RETURN(const std::string mailed,
                       membership.mailbox->Receive(static_cast<int>(membership.host_ranks.first)));
  SegmentInvitation invitation = {};
  mailed.copy(reinterpret_cast<char*>(&invitation), sizeof invitation);
  const SocketName name(invitation.socket_name);
  const UniqueFd link = Impatient(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  DescriptorMessage message;
  const bool connected = connect(link.get(), name.get(), sizeof name.address) == 0;
  const std::stop_callback give_up(membership.over, [&] { shutdown(link.get(), SHUT_RDWR); });
  if (!connected ||
      send(link.get(), &invitation.secret, sizeof invitation.secret, MSG_NOSIGNAL) < 0 ||
      recvmsg(link.get(), &message.header, MSG_CMSG_CLOEXEC) != 1 ||
      CMSG_FIRSTHDR(&message.header) == nullptr) {
    return PeerLost("it did not hand over the shared memory");
  }
  int segment = -1;
  std::memcpy(&segment, CMSG_DATA(CMSG_FIRSTHDR(&message.header)), sizeof segment);
  return UniqueFd(segment);
}

}  // namespace

absl::StatusOr<Pages> ShareSegment(const Membership& membership, int64_t bytes) {
  const bool first = membership.rank == membership.host_ranks.first;
  DDP_ASSIGN_OR_RETURN(const UniqueFd segment,
                       first ? Offer(membership, bytes) : Collect(membership));
  return Pages::MapShared(segment.get(), bytes);
}

}  // namespace ddp::runtime
