#pragma once

#include "worker/engine/backend/cuda/kernels/kernels.h"

// The kernels on either side of an exchange of tokens, which token_exchange.h explains.

namespace ddp::engine::cuda {

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wpadded"

// What a rank keeps for one peer.
struct TokenSlot {
  uint64_t round;  // How many tokens it has written for that peer.
  uint64_t sent;
  uint64_t received;
};

struct TokenRound {
  TokenSlot* slots;  // By rank.
  const int32_t* peers;
  int32_t* failed;  // Once it is set, every later round fails too.
  uint64_t communicator;
  int32_t rank;
  int32_t peer_count;
};

// Writes each peer's next token, or a wrong one after an abort or a failed round.
struct WriteTokens {
  TokenRound round;
  const volatile int32_t* aborted;  // In mapped host memory.
};

// Sets `failed` unless every token, sent or received, is right.
struct CheckTokens {
  TokenRound round;
};

#pragma GCC diagnostic pop

}  // namespace ddp::engine::cuda
