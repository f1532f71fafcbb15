#include "worker/engine/backend/cuda/nccl/token_exchange.h"

#include <cstddef>

#include "worker/engine/backend/cuda/gpu.h"

namespace ddp::engine::cuda {
namespace {

Transfer TokenAt(int peer, size_t offset) {
  return {peer, {static_cast<int64_t>(peer * sizeof(TokenSlot) + offset)}, sizeof(uint64_t)};
}

}  // namespace

absl::StatusOr<std::unique_ptr<TokenExchange>> TokenExchange::Open(Gpu& gpu, int rank, int ranks) {
  auto tokens = std::make_unique<TokenExchange>(gpu);
  tokens->rank_ = rank;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank || ranks == 1) tokens->peers_.push_back(peer);
  }
  DDP_RETURN_IF_ERROR(gpu.Allocate(tokens->slots_, ranks * int64_t{sizeof(TokenSlot)}));
  DDP_RETURN_IF_ERROR(gpu.Upload(tokens->peer_list_, std::as_bytes(std::span(tokens->peers_))));
  // A round without peers loads the kernels, which must not happen behind a transfer.
  DDP_RETURN_IF_ERROR(gpu.Complete(tokens->EnqueueWith({})));
  return tokens;
}

absl::Status TokenExchange::EnqueueWith(const std::vector<int32_t>& peers) {
  DDP_ASSIGN_OR_RETURN(NcclGroup* const nccl, gpu_.Nccl());
  const TokenRound round = {static_cast<TokenSlot*>(slots_.get()),
                            static_cast<const int32_t*>(peer_list_.get()),
                            gpu_.failed_flag(),
                            nccl->id(),
                            rank_,
                            static_cast<int32_t>(peers.size())};
  Exchange exchange;
  for (const int peer : peers) {
    exchange.sends.push_back(TokenAt(peer, offsetof(TokenSlot, sent)));
    exchange.receives.push_back(TokenAt(peer, offsetof(TokenSlot, received)));
  }
  cudaStream_t stream = gpu_.main_stream();
  DDP_CUDA(Launch(WriteTokens{round, gpu_.abort_flag()}, stream));
  DDP_RETURN_IF_ERROR(nccl->Enqueue(exchange, slots_.get(), stream));
  DDP_CUDA(Launch(CheckTokens{round}, stream));
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
