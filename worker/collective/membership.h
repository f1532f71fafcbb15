#pragma once

#include <string>

#include "common/range.h"
#include "common/status.h"

namespace ddp {

// Carries small rendezvous messages between the ranks of one generation, in order.
class Mailbox {
 public:
  virtual ~Mailbox() = default;

  virtual void Send(int peer, const std::string& content) = 0;
  // Blocks for `peer`'s next letter.
  virtual absl::StatusOr<std::string> Receive(int peer) = 0;
};

// One rank's place in a generation.
struct Membership {
  int rank = 0;
  int size = 1;
  Range host_ranks = {0, 1};  // Those that can share memory with this one, itself included.
  std::string address;        // The IP address to listen on for the others.
  Mailbox* mailbox = nullptr;

  // Returns rank 0's `content` on every rank.
  absl::StatusOr<std::string> Broadcast(const std::string& content) const;

  // Waits for every rank. Fails on rank 0 if one has another `value`, naming `what`.
  absl::Status Agree(absl::string_view what, const std::string& value) const;

  absl::Status Barrier() const { return Agree("", ""); }
};

// The error of a rank whose peer failed. It is a symptom, never a job's first cause.
absl::Status PeerLost(absl::string_view detail);
bool IsPeerLost(const absl::Status& status);

}  // namespace ddp
