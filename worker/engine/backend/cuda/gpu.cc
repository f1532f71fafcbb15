#include "worker/engine/backend/cuda/gpu.h"

#include <atomic>
#include <bit>

#include "worker/runtime/comm/host_process_group.h"

namespace ddp::engine::cuda {

absl::StatusOr<std::unique_ptr<Gpu>> Gpu::Open(int index) {
  DDP_CUDA(cudaSetDevice(index));
  auto gpu = std::make_unique<Gpu>();
  DDP_RETURN_IF_ERROR(gpu->LaneAt(0).status());
  DDP_CUDA(cublasLtCreate(Into(gpu->cublas_)));
  DDP_CUDA(cudaHostAlloc(Into(gpu->pinned_), sizeof(Pinned), cudaHostAllocMapped));
  DDP_CUDA(cudaHostGetDevicePointer(&gpu->pinned_on_device_, gpu->pinned_.get(), 0));
  gpu->pinned().aborted = 0;
  DDP_RETURN_IF_ERROR(gpu->Allocate(gpu->outcome_, sizeof(Outcome)));
  DDP_RETURN_IF_ERROR(gpu->Allocate(gpu->clocks_, kClocks * sizeof(uint64_t)));
  DDP_RETURN_IF_ERROR(gpu->Allocate(gpu->step_, sizeof(StepValues)));
  DDP_RETURN_IF_ERROR(gpu->Allocate(gpu->failed_, sizeof(int32_t)));
  for (Event& event : gpu->finished_) DDP_RETURN_IF_ERROR(CreateEvent(event));
  return gpu;
}

absl::StatusOr<Lane> Gpu::LaneAt(int index) {
  while (std::ssize(lanes_) <= index) {
    OwnedLane lane;
    DDP_CUDA(cudaStreamCreateWithFlags(Into(lane.stream), cudaStreamNonBlocking));
    DDP_CUDA(cudnnCreate(Into(lane.cudnn)));
    DDP_CUDA(cudnnSetStream(lane.cudnn.get(), lane.stream.get()));
    lanes_.push_back(std::move(lane));
  }
  return Lane{lanes_[index].stream.get(), lanes_[index].cudnn.get()};
}

absl::Status Gpu::Reserve(Address end) {
  graphs_.clear();
  memory_.reset();
  return Allocate(memory_, end.bytes);
}

absl::Status Gpu::Allocate(DeviceMemory& memory, int64_t bytes) {
  DDP_CUDA(cudaMalloc(Into(memory), bytes));
  DDP_CUDA(cudaMemsetAsync(memory.get(), 0, bytes, main_stream()));
  return AwaitIdle();
}

absl::Status Gpu::Upload(DeviceMemory& memory, std::span<const std::byte> bytes) {
  if (bytes.empty()) return absl::OkStatus();
  DDP_RETURN_IF_ERROR(Allocate(memory, std::ssize(bytes)));
  return Copy(memory.get(), bytes.data(), std::ssize(bytes));
}

absl::Status Gpu::Copy(void* to, const void* from, int64_t bytes) {
  DDP_RETURN_IF_ERROR(AwaitIdle());  // A copy of pageable memory would block behind a dead peer.
  DDP_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_stream()));
  return AwaitIdle();
}

absl::Status Gpu::Connect(runtime::ProcessGroup& group) {
  DDP_RETURN_IF_ERROR(Reset());
  return group.size() == 1 ? absl::OkStatus() : Join(group);
}

absl::Status Gpu::ConnectToItself(const std::stop_token& over) {
  DDP_RETURN_IF_ERROR(Reset());
  DDP_ASSIGN_OR_RETURN(const auto alone, runtime::JoinHostProcessGroup({.over = over}));
  return Join(*alone);
}

absl::Status Gpu::Reset() {
  Disconnect();
  DDP_CUDA(cudaMemsetAsync(failed_.get(), 0, sizeof(int32_t), main_stream()));
  DDP_RETURN_IF_ERROR(AwaitIdle());
  tokens_.reset();
  pinned().aborted = 0;
  collected_ = launched_;
  nccl_failure_ = absl::OkStatus();
  return absl::OkStatus();
}

absl::Status Gpu::Join(runtime::ProcessGroup& group) {
  DDP_ASSIGN_OR_RETURN(nccl_, NcclGroup::Join(group));
  auto tokens = TokenExchange::Open(*this, group.rank(), group.size());
  if (!tokens.ok()) return Fail(tokens.status());
  tokens_ = *std::move(tokens);
  return absl::OkStatus();
}

// The flag goes up first, so that no token vouches for what the abort leaves in the buffers.
void Gpu::Disconnect() {
  RaiseAbortFlag();
  graphs_.clear();
  nccl_.reset();
}

void Gpu::RaiseAbortFlag() {
  if (pinned_ != nullptr) pinned().aborted = 1;
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

absl::Status Gpu::Fail(const absl::Status& cause) {
  nccl_failure_.Update(cause);
  Disconnect();
  return nccl_failure_;
}

absl::StatusOr<NcclGroup*> Gpu::Nccl() const {
  if (nccl_ != nullptr) return nccl_.get();
  return nccl_failure_.ok() ? runtime::GenerationOver() : nccl_failure_;
}

absl::Status Gpu::Complete(const absl::Status& enqueued) {
  return enqueued.ok() ? AwaitIdle() : Fail(enqueued);
}

Conclude Gpu::Conclusion(FloatPtr stats) const {
  return {stats.In(memory()), failed_flag(), static_cast<Outcome*>(outcome_.get()), Clock(0),
          kClocks};
}

absl::Status Gpu::Launch(const Executable& executable, const StepValues& values) {
  DDP_RETURN_IF_ERROR(nccl_failure_);
  StepValues& staged = pinned().steps[next_slot()] = values;
  DDP_CUDA(
      cudaMemcpyAsync(step_.get(), &staged, sizeof staged, cudaMemcpyHostToDevice, main_stream()));
  DDP_CUDA(cudaGraphLaunch(graphs_.at(&executable).get(), main_stream()));
  DDP_CUDA(cudaMemcpyAsync(&pinned().outcomes[next_slot()], outcome_.get(), sizeof(Outcome),
                           cudaMemcpyDeviceToHost, main_stream()));
  DDP_CUDA(cudaEventRecord(finished_[next_slot()].get(), main_stream()));
  ++launched_;
  return absl::OkStatus();
}

absl::StatusOr<BatchStats> Gpu::Collect() {
  const int64_t slot = collected_++ % kQueueDepth;
  DDP_RETURN_IF_ERROR(Await([&] { return cudaEventQuery(finished_[slot].get()); }));
  const Outcome outcome = pinned().outcomes[slot];
  if (outcome.whole == 0)
    return Fail(runtime::PeerLost("a rank aborted, so its data may be incomplete"));
  times_.compute += outcome.compute_seconds;
  times_.wait += outcome.wait_seconds;
  return std::bit_cast<BatchStats>(outcome.stats);
}

absl::Status Gpu::AwaitIdle() {
  const bool was_connected = nccl_ != nullptr;
  DDP_RETURN_IF_ERROR(Await([&] { return cudaStreamQuery(main_stream()); }));
  return was_connected ? nccl_failure_ : absl::OkStatus();
}

absl::Status Gpu::Await(const std::function<cudaError_t()>& query) {
  return PollUntil([&]() -> absl::StatusOr<bool> {
    const cudaError_t state = query();
    if (state != cudaErrorNotReady) {
      DDP_RETURN_IF_ERROR(ToStatus(state, "work on the GPU"));
      return true;
    }
    if (nccl_ != nullptr && !(nccl_failure_ = nccl_->Poll().status()).ok()) Disconnect();
    return false;
  });
}

}  // namespace ddp::engine::cuda
