#pragma once

#include <optional>
#include <stop_token>
#include <string>

#include "common/base/range.h"
#include "common/base/status.h"

namespace ddp::runtime {

// Carries the few messages with which a generation's ranks find each other, in order. They pass
// through the coordinator.
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  virtual void Send(int peer, const std::string& content) = 0;
  // Blocks for `peer`'s next message, or until the generation is over.
  virtual absl::StatusOr<std::string> Receive(int peer) = 0;
};

// One rank's place in a generation.
struct Membership {
  int rank = 0;
  int size = 1;
  Range host_ranks = {0, 1};  // Those that can share memory with this one, itself included.
  std::string address;        // The IP address to listen on for the others.
  Mailbox* mailbox = nullptr;
  // Fires when the generation is over. Whatever waits for a peer then gives up with PeerLost.
  std::stop_token over;
  // A host that acknowledges no packet for this long is cut off.
  double cut_seconds = 30;
};

// The error of a rank that cannot go on in its generation. It is a symptom, never a first cause.
absl::Status PeerLost(absl::string_view detail);
inline absl::Status GenerationOver() { return PeerLost("the generation is over"); }
bool IsPeerLost(const absl::Status& status);

// A PeerLost for which the network is to blame, and the rank that such an error names.
absl::Status CutOff(int peer);
std::optional<int> CutPeerOf(const absl::Status& status);

}  // namespace ddp::runtime
