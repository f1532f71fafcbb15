#pragma once

#include <memory>
#include <vector>

#include "common/os/pages.h"
#include "worker/runtime/comm/process_group.h"

namespace ddp::runtime {

// One ring buffer for each ordered pair of a host's ranks, so memory does not grow with the model.
class ShmTransport {
 public:
  static absl::StatusOr<std::unique_ptr<ShmTransport>> Join(const Membership& membership);

  ShmTransport(const Membership& membership, Pages segment);

  // Completes the transfers whose peers are on this host, and skips the rest.
  absl::Status Exchange(std::span<const PeerBuffer> sends, std::span<const PeerBuffer> receives);

  std::span<std::byte> BoardOf(int rank) const;

 private:
  struct RankSlot;
  struct Ring;
  enum class Direction { kSend, kReceive };

  static int64_t RingCapacity(int64_t ranks);
  static int64_t RingBytes(int64_t ranks);

  RankSlot& SlotOf(int64_t rank) const;
  Ring& RingOf(int from, int to) const;

  // Tells the others where this rank runs, and returns whether none of them last ran there.
  bool ClaimCore() const;

  // Moves what it can without waiting. Returns whether all transfers are complete.
  bool Advance(Direction direction, std::span<const PeerBuffer> transfers,
               std::vector<size_t>& moved);
  size_t Move(Direction direction, int peer, std::span<std::byte> data);

  int rank_;
  Range ranks_;
  Pages segment_;
  std::stop_token over_;
  // Kept between calls so that a step allocates nothing.
  std::vector<size_t> sent_;
  std::vector<size_t> received_;
  std::vector<bool> stalled_;
};

}  // namespace ddp::runtime
