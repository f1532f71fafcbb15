#pragma once

#include <memory>
#include <vector>

#include "worker/engine/backend/cuda/handles.h"
#include "worker/engine/backend/cuda/kernels/commit.h"

namespace ddp::engine::cuda {

class Gpu;

// Proof that transfers were whole. An aborted NCCL kernel skips its copies but tells its peers
// that their data has come, and the kernels behind it send on whatever their buffers hold. So a
// transfer's end proves nothing, even to a rank that has not aborted.
//
// After its transfers, a rank writes a token for each peer, but only if its abort flag is still
// down. The flag goes up before NCCL's own, so a right token shows that nothing which that rank
// sent or received before it was cut short. Tokens travel directly, and none is used twice.
class TokenExchange {
 public:
  // For the communicator that `gpu` has just joined.
  static absl::StatusOr<std::unique_ptr<TokenExchange>> Open(Gpu& gpu, int rank, int ranks);

  explicit TokenExchange(Gpu& gpu) : gpu_(gpu) {}

  // Queues a round on the main stream, which sets the GPU's `failed` flag unless it succeeds. All
  // ranks must do the same. It can be captured. A rank that is alone is its own peer.
  absl::Status Enqueue() { return EnqueueWith(peers_); }

 private:
  // With all peers, or with none.
  absl::Status EnqueueWith(const std::vector<int32_t>& peers);

  Gpu& gpu_;
  int32_t rank_ = 0;
  std::vector<int32_t> peers_;
  DeviceMemory slots_;
  DeviceMemory peer_list_;
};

}  // namespace ddp::engine::cuda
