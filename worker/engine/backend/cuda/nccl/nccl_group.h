#pragma once

#include <functional>
#include <memory>

#include "worker/engine/backend/command_list.h"
#include "worker/engine/backend/cuda/errors.h"
#include "worker/runtime/comm/process_group.h"

namespace ddp::engine::cuda {

// Polls until `poll` says true or fails. Nothing here blocks in a library, where a dead peer
// would hold it for ever.
absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& poll);

// A non-blocking NCCL communicator for one generation.
class NcclGroup {
 public:
  // Every rank must call it, with its GPU current.
  static absl::StatusOr<std::unique_ptr<NcclGroup>> Join(runtime::ProcessGroup& hosts);

  // Aborts whatever is in flight. NCCL waits here for the graphs that captured this communicator,
  // so destroy those first.
  ~NcclGroup();

  // Both return once the work is on `stream`. `memory` is what the addresses count from.
  absl::Status Enqueue(const Exchange& exchange, void* memory, cudaStream_t stream);
  absl::Status Enqueue(const AllReduce& reduce, void* memory, cudaStream_t stream);

  // Fails once the communicator has, or its generation is over. Otherwise says whether it is ready
  // for another call.
  absl::StatusOr<bool> Poll();

  // The same on all of its ranks, and another for each communicator.
  uint64_t id() const { return id_; }

 private:
  absl::StatusOr<bool> IsReady();
  absl::Status AwaitEnqueued(cudaStream_t stream);

  ncclComm_t communicator_ = nullptr;
  uint64_t id_ = 0;
  std::stop_token over_;
};

}  // namespace ddp::engine::cuda
