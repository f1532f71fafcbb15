#include "worker/engine/backend/cuda/nccl/nccl_group.h"

#include <chrono>
#include <thread>

#include "common/base/sampler.h"
#include "worker/runtime/comm/collectives.h"

namespace ddp::engine::cuda {

absl::Status PollUntil(const std::function<absl::StatusOr<bool>()>& poll) {
  constexpr auto kBusyTime = std::chrono::milliseconds(2);
  const auto start = std::chrono::steady_clock::now();
  while (true) {
    DDP_ASSIGN_OR_RETURN(const bool done, poll());
    if (done) return absl::OkStatus();
    if (std::chrono::steady_clock::now() - start < kBusyTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
}

absl::StatusOr<std::unique_ptr<NcclGroup>> NcclGroup::Join(runtime::ProcessGroup& hosts) {
  ncclUniqueId id = {};
  if (hosts.rank() == 0) DDP_CUDA(ncclGetUniqueId(&id));
  DDP_ASSIGN_OR_RETURN(
      const std::string shared,
      runtime::Broadcast(hosts, hosts.AllRanks(), {id.internal, sizeof id.internal}));
  shared.copy(id.internal, sizeof id.internal);

  auto group = std::make_unique<NcclGroup>();
  for (const char byte : shared) group->id_ = MixWords(group->id_, static_cast<uint8_t>(byte));
  group->over_ = hosts.over();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  DDP_CUDA(ncclCommInitRankConfig(&group->communicator_, hosts.size(), id, hosts.rank(), &config));
  DDP_RETURN_IF_ERROR(PollUntil([&] { return group->Poll(); }));
  return group;
}

NcclGroup::~NcclGroup() {
  if (communicator_ != nullptr) ncclCommAbort(communicator_);
}

absl::Status NcclGroup::Enqueue(const Exchange& exchange, void* memory, cudaStream_t stream) {
  if (exchange.sends.empty() && exchange.receives.empty()) return absl::OkStatus();
  DDP_CUDA(ncclGroupStart());
  absl::Status status;  // The group must be closed even after an error.
  for (const auto& [peer, data, bytes] : exchange.sends) {
    status.Update(ToStatus(ncclSend(data.In(memory), bytes, ncclUint8, peer, communicator_, stream),
                           "ncclSend"));
  }
  for (const auto& [peer, data, bytes] : exchange.receives) {
    status.Update(ToStatus(ncclRecv(data.In(memory), bytes, ncclUint8, peer, communicator_, stream),
                           "ncclRecv"));
  }
  status.Update(ToStatus(ncclGroupEnd(), "ncclGroupEnd"));
  return status.ok() ? AwaitEnqueued(stream) : status;
}

absl::Status NcclGroup::Enqueue(const AllReduce& reduce, void* memory, cudaStream_t stream) {
  float* data = reduce.data.In(memory);
  if (!reduce.contributes) DDP_CUDA(cudaMemsetAsync(data, 0, reduce.count * sizeof(float), stream));
  DDP_CUDA(ncclAllReduce(data, data, reduce.count, ncclFloat, ncclSum, communicator_, stream));
  return AwaitEnqueued(stream);
}

// NCCL enqueues on a thread of its own. If a capture ended under it, it would count a reference for
// a graph that no longer exists, and an abort would wait for that for ever. The peers are connected
// by then, so this wait does not depend on them.
absl::Status NcclGroup::AwaitEnqueued(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  DDP_CUDA(cudaStreamIsCapturing(stream, &capture));
  return PollUntil([&] { return capture == cudaStreamCaptureStatusNone ? Poll() : IsReady(); });
}

absl::StatusOr<bool> NcclGroup::Poll() {
  return over_.stop_requested() ? runtime::GenerationOver() : IsReady();
}

absl::StatusOr<bool> NcclGroup::IsReady() {
  ncclResult_t state = ncclSuccess;
  DDP_CUDA(ncclCommGetAsyncError(communicator_, &state));
  DDP_RETURN_IF_ERROR(ToStatus(state, "NCCL"));
  return state == ncclSuccess;
}

}  // namespace ddp::engine::cuda
