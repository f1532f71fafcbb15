#include "worker/cuda/gpu.h"

#include <atomic>
#include <bit>

namespace ddp::cuda {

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
  return Allocate(memory_, end * int64_t{sizeof(float)});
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

absl::Status Gpu::Connect(const Membership& membership) {
  Disconnect();
  DDP_RETURN_IF_ERROR(AwaitIdle());
  pinned().aborted = 0;
  collected_ = launched_;
  nccl_failure_ = absl::OkStatus();
  if (membership.size == 1) return absl::OkStatus();
  DDP_ASSIGN_OR_RETURN(nccl_, NcclGroup::Join(membership));
  return absl::OkStatus();
}

// The flag goes up first, so that no update uses what the abort leaves in the buffers.
void Gpu::Disconnect() {
  if (pinned_ != nullptr) pinned().aborted = 1;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  graphs_.clear();
  nccl_.reset();
}

Conclude Gpu::Conclusion(Address totals) const {
  return {memory() + totals, &static_cast<Pinned*>(pinned_on_device_)->aborted,
          static_cast<Outcome*>(outcome_.get()), Clock(0), kClocks};
}

absl::Status Gpu::Launch(const Routine& routine, const StepValues& values) {
  DDP_RETURN_IF_ERROR(nccl_failure_);
  StepValues& staged = pinned().steps[next_slot()] = values;
  DDP_CUDA(
      cudaMemcpyAsync(step_.get(), &staged, sizeof staged, cudaMemcpyHostToDevice, main_stream()));
  DDP_CUDA(cudaGraphLaunch(graphs_.at(&routine).get(), main_stream()));
  DDP_CUDA(cudaMemcpyAsync(&pinned().outcomes[next_slot()], outcome_.get(), sizeof(Outcome),
                           cudaMemcpyDeviceToHost, main_stream()));
  DDP_CUDA(cudaEventRecord(finished_[next_slot()].get(), main_stream()));
  ++launched_;
  return absl::OkStatus();
}

absl::StatusOr<Totals> Gpu::Collect() {
  const int64_t slot = collected_++ % kQueueDepth;
  DDP_RETURN_IF_ERROR(Await([&] { return cudaEventQuery(finished_[slot].get()); }));
  const Outcome outcome = pinned().outcomes[slot];
  if (outcome.whole == 0) return nccl_failure_;
  times_.compute += outcome.compute_seconds;
  times_.wait += outcome.wait_seconds;
  return std::bit_cast<Totals>(outcome.totals);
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

}  // namespace ddp::cuda
