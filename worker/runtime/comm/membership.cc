#include "worker/runtime/comm/membership.h"

namespace ddp::runtime {

absl::Status PeerLost(absl::string_view detail) {
  return absl::UnavailableError(absl::StrCat("lost the connection to a peer: ", detail));
}

bool IsPeerLost(const absl::Status& status) { return absl::IsUnavailable(status); }

// The rank is in the text, since a script's errors pass through Python as text.
constexpr absl::string_view kCutText = "the network carries no packets to rank ";

absl::Status CutOff(int peer) { return PeerLost(absl::StrCat(kCutText, peer)); }

std::optional<int> CutPeerOf(const absl::Status& status) {
  const size_t at = status.message().find(kCutText);
  if (at == absl::string_view::npos) return std::nullopt;
  return std::atoi(std::string(status.message().substr(at + kCutText.size())).c_str());
}

}  // namespace ddp::runtime
