#pragma once

#include "worker/engine/backend/cuda/kernels/commit.h"
#include "worker/engine/backend/cuda/kernels/common.cuh"

namespace ddp::engine::cuda {

inline Grid GridFor(const WriteTokens& /*p*/) { return {1, kWarp}; }
inline Grid GridFor(const CheckTokens& /*p*/) { return {1, kWarp}; }

// Stale data may be an earlier round's token or, in buffers that connections share, another
// pair's. The odd factor keeps them distinct, and changes both of the words that NCCL moves.
__device__ inline uint64_t TokenFor(uint64_t communicator, uint64_t round, uint64_t from,
                                    uint64_t to) {
  return communicator + 0x9e3779b97f4a7c15 * (((from << 16 | to) << 32) + round);
}

__device__ inline void Run(const WriteTokens& p) {
  const TokenRound& round = p.round;
  for (int i = static_cast<int>(threadIdx.x); i < round.peer_count; i += kWarp) {
    TokenSlot& slot = round.slots[round.peers[i]];
    const uint64_t token = TokenFor(round.communicator, ++slot.round, round.rank, round.peers[i]);
    slot.sent = *p.aborted == 0 && *round.failed == 0 ? token : ~token;
  }
}

__device__ inline void Run(const CheckTokens& p) {
  const TokenRound& round = p.round;
  for (int i = static_cast<int>(threadIdx.x); i < round.peer_count; i += kWarp) {
    const int peer = round.peers[i];
    const TokenSlot slot = round.slots[peer];
    if (slot.sent != TokenFor(round.communicator, slot.round, round.rank, peer) ||
        slot.received != TokenFor(round.communicator, slot.round, peer, round.rank))
      *round.failed = 1;
  }
}

}  // namespace ddp::engine::cuda
