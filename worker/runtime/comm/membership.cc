#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

absl::Status PeerLost(absl::string_view detail) {
  return absl::UnavailableError(absl::StrCat("lost the connection to a peer: ", detail));
}

bool IsPeerLost(const absl::Status& status) { return absl::IsUnavailable(status); }

}  // namespace ddp::runtime
