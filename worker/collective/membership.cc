#include "worker/collective/membership.h"

namespace ddp {

absl::StatusOr<std::string> Membership::Broadcast(const std::string& content) const {
  if (rank != 0) return mailbox->Receive(0);
  for (int peer = 1; peer < size; ++peer) mailbox->Send(peer, content);
  return content;
}

absl::Status Membership::Agree(absl::string_view what, const std::string& value) const {
  if (rank != 0) mailbox->Send(0, value);
  for (int peer = 1; rank == 0 && peer < size; ++peer) {
    DDP_ASSIGN_OR_RETURN(const std::string theirs, mailbox->Receive(peer));
    if (theirs != value) return BadInput("ranks 0 and ", peer, " have different ", what);
  }
  return Broadcast("").status();
}

absl::Status PeerLost(absl::string_view detail) {
  return absl::UnavailableError(absl::StrCat("lost the connection to a peer: ", detail));
}

bool IsPeerLost(const absl::Status& status) { return absl::IsUnavailable(status); }

}  // namespace ddp
