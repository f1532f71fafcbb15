#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

absl::StatusOr<std::string> Membership::Broadcast(const std::string& content) const {
  if (rank != 0) return mailbox->Receive(0);
  for (int peer = 1; peer < size; ++peer) mailbox->Send(peer, content);
  return content;
}

absl::Status Membership::Barrier() const {
  if (rank != 0) mailbox->Send(0, "");
  for (int peer = 1; rank == 0 && peer < size; ++peer)
    DDP_RETURN_IF_ERROR(mailbox->Receive(peer).status());
  return Broadcast("").status();
}

absl::Status PeerLost(absl::string_view detail) {
  return absl::UnavailableError(absl::StrCat("lost the connection to a peer: ", detail));
}

bool IsPeerLost(const absl::Status& status) { return absl::IsUnavailable(status); }

}  // namespace ddp::runtime
