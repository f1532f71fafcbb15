#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>

#include "worker/engine/backend/cuda/handles.h"
#include "worker/engine/backend/cuda/nccl/nccl_group.h"
#include "worker/engine/backend/cuda/nccl/token_exchange.h"
#include "worker/engine/backend/cuda/program.h"

namespace ddp::engine::cuda {

// Launches in flight. The host prepares one while the GPU runs the other, so whatever a launch
// needs in pinned memory exists twice.
inline constexpr int kQueueDepth = 2;

// Micro-batches side by side.
inline constexpr int kBranches = 8;
inline constexpr int kClocks = kBranches + 2;

// One GPU's streams, memory and communicator, and the launches in flight on it.
class Gpu {
 public:
  using GraphExec = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  static absl::StatusOr<std::unique_ptr<Gpu>> Open(int index);
  ~Gpu() { Disconnect(); }

  // Lane 0 is the main one: launches, copies and NCCL are ordered on it.
  absl::StatusOr<Lane> LaneAt(int index);
  cudaStream_t main_stream() const { return lanes_[0].stream.get(); }
  cublasLtHandle_t cublas() const { return cublas_.get(); }

  absl::Status Reserve(Address end);
  void* memory() const { return memory_.get(); }

  // Zeroed.
  absl::Status Allocate(DeviceMemory& memory, int64_t bytes);
  absl::Status Upload(DeviceMemory& memory, std::span<const std::byte> bytes);
  // In either direction, after all earlier launches. Returns when the copy is complete.
  absl::Status Copy(void* to, const void* from, int64_t bytes);

  absl::Status Connect(runtime::ProcessGroup& group);
  // Connect makes no communicator for one rank. This does, to test NCCL on one GPU.
  absl::Status ConnectToItself(const std::stop_token& over);
  void Disconnect();
  // Disconnect's first step: no round of tokens that begins after it succeeds.
  void RaiseAbortFlag();
  // Both as kernels see them. The second is set from the first failed round of tokens on.
  const volatile int32_t* abort_flag() const {
    return &static_cast<Pinned*>(pinned_on_device_)->aborted;
  }
  int32_t* failed_flag() const { return static_cast<int32_t*>(failed_.get()); }

  // Fails without peers, and after a failure.
  absl::StatusOr<NcclGroup*> Nccl() const;
  // Only while there is a communicator.
  TokenExchange& tokens() const { return *tokens_; }
  // Waits for collectives that were just queued outside a capture, or aborts if `enqueued` is a
  // failure. Either way, no kernel is left waiting for a peer.
  absl::Status Complete(const absl::Status& enqueued);

  // Graphs belong to the communicator that they captured, and end with it.
  std::map<const Executable*, GraphExec>& graphs() { return graphs_; }

  // The kernel that ends a launch whose BatchStats are at `stats`.
  Conclude Conclusion(FloatPtr stats) const;
  // Which of the kQueueDepth copies the next launch uses.
  int next_slot() const { return static_cast<int>(launched_ % kQueueDepth); }
  absl::Status Launch(const Executable& executable, const StepValues& values);
  // Where the running launch finds its values.
  const StepValues* step() const { return static_cast<const StepValues*>(step_.get()); }
  absl::StatusOr<BatchStats> Collect();

  absl::Status AwaitIdle();

  // Where a launch notes the time: at its start in clock 0, and after a lane's last micro-batch.
  uint64_t* Clock(int index) const { return static_cast<uint64_t*>(clocks_.get()) + index; }
  DeviceTimes& times() { return times_; }

 private:
  struct OwnedLane {
    Stream stream;
    Owned<cudnnHandle_t, cudnnDestroy> cudnn;
  };
  struct Pinned {
    volatile int32_t aborted;
    Outcome outcomes[kQueueDepth];
    StepValues steps[kQueueDepth];
  };

  Pinned& pinned() const { return *static_cast<Pinned*>(pinned_.get()); }
  absl::Status Reset();
  absl::Status Join(runtime::ProcessGroup& group);
  // Aborts, and returns the communicator's first failure.
  absl::Status Fail(const absl::Status& cause);
  // Waits for `query`, and aborts the communicator if that fails meanwhile.
  absl::Status Await(const std::function<cudaError_t()>& query);

  std::deque<OwnedLane> lanes_;
  Owned<cublasLtHandle_t, cublasLtDestroy> cublas_;
  DeviceMemory memory_;
  DeviceMemory outcome_;
  DeviceMemory clocks_;
  DeviceMemory step_;
  DeviceMemory failed_;
  DeviceTimes times_;
  PinnedMemory pinned_;
  void* pinned_on_device_ = nullptr;
  std::array<Event, kQueueDepth> finished_;
  int64_t launched_ = 0;
  int64_t collected_ = 0;
  std::unique_ptr<NcclGroup> nccl_;
  std::unique_ptr<TokenExchange> tokens_;
  absl::Status nccl_failure_;  // Why there is no communicator any more.
  std::map<const Executable*, GraphExec> graphs_;
};

}  // namespace ddp::engine::cuda
