#include "worker/runtime/comm/shm/shm_transport.h"

#include <sched.h>

#include <algorithm>
#include <bit>

#include "worker/runtime/comm/shm/doorbell.h"
#include "worker/runtime/comm/shm/shared_segment.h"

namespace ddp::runtime {
namespace {

// Small enough for the reader to start while the writer is still at work.
constexpr uint64_t kChunkBytes = 1 << 15;
constexpr int64_t kBoardBytes = 64 << 20;

}  // namespace

// The segment holds one RankSlot a rank, then the rings, each followed by its bytes, and then
// the boards.
struct ShmTransport::RankSlot {
  Doorbell doorbell;
  std::atomic<int> core;  // Counted from one.
};

struct ShmTransport::Ring {
  alignas(64) std::atomic<uint64_t> written;
  alignas(64) std::atomic<uint64_t> read;

  std::byte* bytes() { return reinterpret_cast<std::byte*>(this + 1); }
};

int64_t ShmTransport::RingCapacity(int64_t ranks) {
  constexpr uint64_t kBytesARank = 1 << 21;
  return static_cast<int64_t>(
      std::clamp<uint64_t>(std::bit_floor(kBytesARank / ranks), 1 << 13, 1 << 18));
}

int64_t ShmTransport::RingBytes(int64_t ranks) {
  return int64_t{sizeof(Ring)} + RingCapacity(ranks);
}

absl::StatusOr<std::unique_ptr<ShmTransport>> ShmTransport::Join(const Membership& membership) {
  const int64_t ranks = membership.host_ranks.size();
  const int64_t bytes =
      ranks * (int64_t{sizeof(RankSlot)} + ranks * RingBytes(ranks) + kBoardBytes);
  DDP_ASSIGN_OR_RETURN(Pages segment, ShareSegment(membership, bytes));
  return std::make_unique<ShmTransport>(membership, std::move(segment));
}

ShmTransport::ShmTransport(const Membership& membership, Pages segment)
    : rank_(membership.rank),
      ranks_(membership.host_ranks),
      segment_(std::move(segment)),
      over_(membership.over) {}

ShmTransport::RankSlot& ShmTransport::SlotOf(int64_t rank) const {
  return segment_.as<RankSlot>()[rank - ranks_.first];
}

ShmTransport::Ring& ShmTransport::RingOf(int from, int to) const {
  auto* rings = reinterpret_cast<std::byte*>(segment_.as<RankSlot>() + ranks_.size());
  const int64_t index = (from - ranks_.first) * ranks_.size() + (to - ranks_.first);
  return *reinterpret_cast<Ring*>(rings + index * RingBytes(ranks_.size()));
}

std::span<std::byte> ShmTransport::BoardOf(int rank) const {
  return segment_.bytes().last((ranks_.end - rank) * kBoardBytes).first(kBoardBytes);
}

bool ShmTransport::ClaimCore() const {
  const int core = sched_getcpu() + 1;
  if (SlotOf(rank_).core != core) SlotOf(rank_).core = core;  // Unwritten, it stays in all caches.
  for (int64_t rank = ranks_.first; rank < ranks_.end; ++rank) {
    if (rank != rank_ && SlotOf(rank).core == core) return false;
  }
  return true;
}

absl::Status ShmTransport::Exchange(std::span<const PeerBuffer> sends,
                                    std::span<const PeerBuffer> receives) {
  sent_.assign(sends.size(), 0);
  received_.assign(receives.size(), 0);
  const std::stop_callback wake(over_, [this] { SlotOf(rank_).doorbell.Ring(); });
  bool complete = false;
  const auto ended = [&] {
    const bool all_sent = Advance(Direction::kSend, sends, sent_);
    complete = Advance(Direction::kReceive, receives, received_) && all_sent;
    return complete || over_.stop_requested();
  };
  SlotOf(rank_).doorbell.Await(ended, ClaimCore());
  return complete ? absl::OkStatus() : GenerationOver();
}

bool ShmTransport::Advance(Direction direction, std::span<const PeerBuffer> transfers,
                           std::vector<size_t>& moved) {
  bool complete = true;
  stalled_.assign(ranks_.size(), false);
  for (size_t i = 0; i < transfers.size(); ++i) {
    const auto& [peer, data] = transfers[i];
    if (!ranks_.contains(peer) || stalled_[peer - ranks_.first]) continue;
    moved[i] += Move(direction, peer, data.subspan(moved[i]));
    if (moved[i] < data.size()) {
      stalled_[peer - ranks_.first] = true;  // The peer's later transfers queue behind this one.
      complete = false;
    }
  }
  return complete;
}

size_t ShmTransport::Move(Direction direction, int peer, std::span<std::byte> data) {
  const bool sending = direction == Direction::kSend;
  Ring& ring = sending ? RingOf(rank_, peer) : RingOf(peer, rank_);
  const uint64_t capacity = RingCapacity(ranks_.size());
  std::atomic<uint64_t>& cursor = sending ? ring.written : ring.read;
  size_t moved = 0;
  while (moved < data.size()) {
    const uint64_t filled = ring.written - ring.read;
    const uint64_t at = cursor % capacity;
    const uint64_t count = std::min(
        {sending ? capacity - filled : filled, capacity - at, data.size() - moved, kChunkBytes});
    if (count == 0) break;
    if (sending) {
      std::copy_n(&data[moved], count, ring.bytes() + at);
    } else {
      std::copy_n(ring.bytes() + at, count, &data[moved]);
    }
    cursor += count;
    moved += count;
    SlotOf(peer).doorbell.Ring();
  }
  return moved;
}

}  // namespace ddp::runtime
