#include "worker/engine/backend/cuda/cuda_device.h"

#include <numeric>

#include "worker/engine/backend/cuda/executable.h"
#include "worker/engine/backend/cuda/feed.h"
#include "worker/engine/backend/cuda/fusion/kernel_cache.h"
#include "worker/engine/backend/cuda/lower/lower.h"

namespace ddp::engine::cuda {
namespace {

// Kept back for what the libraries and the graphs allocate on first use.
constexpr int64_t kHeadroom = int64_t{768} << 20;

// The Gpu holds NCCL's own communicator, because it must abort that whenever a wait fails.
class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(Gpu& gpu, int ranks) : gpu_(gpu), ranks_(ranks) {}
  ~NcclCommunicator() override { gpu_.Disconnect(); }

  std::string Describe() const override { return ranks_ == 1 ? "none" : "NCCL"; }

 private:
  Gpu& gpu_;
  int ranks_;
};

class CudaDevice : public Device {
 public:
  CudaDevice(std::unique_ptr<Gpu> gpu, DeviceTraits traits, int architecture)
      : gpu_(std::move(gpu)),
        traits_(std::move(traits)),
        cudnn_(gpu_->LaneAt(0)->cudnn),
        kernels_(architecture) {}
  ~CudaDevice() override { gpu_->Disconnect(); }  // Its graphs use the plans and the kernels.

  const DeviceTraits& traits() const override { return traits_; }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(runtime::ProcessGroup& group) override {
    DDP_RETURN_IF_ERROR(gpu_->Connect(group));
    return std::make_unique<NcclCommunicator>(*gpu_, group.size());
  }

  absl::StatusOr<std::unique_ptr<Program>> Compile(const Graph& graph) override {
    DDP_ASSIGN_OR_RETURN(auto program, Lower(graph, {cudnn_, gpu_->cublas()}));
    DDP_RETURN_IF_ERROR(
        gpu_->Upload(program->constants, std::as_bytes(std::span(program->graph.constants))));
    return program;
  }

  std::map<std::string, std::string> Engines() const override { return cudnn_.Engines(); }

  absl::StatusOr<std::unique_ptr<Feed>> OpenFeed(const Table& table, int64_t max_rows) override {
    DDP_ASSIGN_OR_RETURN(const int64_t free, FreeBytes());
    return CudaFeed::Open(*gpu_, table, max_rows, free);
  }

  absl::StatusOr<int64_t> FreeBytes() override {
    size_t free = 0;
    size_t total = 0;
    DDP_CUDA(cudaMemGetInfo(&free, &total));
    const int64_t headroom = std::min(kHeadroom, static_cast<int64_t>(total) / 8);
    return std::max<int64_t>(static_cast<int64_t>(free) + reserved_bytes_ - headroom, 0);
  }

  absl::Status Reserve(Address end) override {
    reserved_bytes_ = end.bytes;
    return gpu_->Reserve(end);
  }

  absl::Status WriteBytes(Address to, std::span<const std::byte> bytes) override {
    return gpu_->Copy(to.In(gpu_->memory()), bytes.data(), std::ssize(bytes));
  }

  absl::Status ReadBytes(Address from, std::span<std::byte> bytes) override {
    return gpu_->Copy(bytes.data(), from.In(gpu_->memory()), std::ssize(bytes));
  }

  absl::StatusOr<std::unique_ptr<Executable>> Record(const CommandList& list) override {
    // Not in Compile, since many programs are made only to learn their size.
    std::vector<std::shared_ptr<FusedKernel>> used;
    for (const Command& command : list.commands) {
      if (const auto* run = std::get_if<RunProgram>(&command.work))
        std::ranges::copy(static_cast<const CudaProgram*>(run->program)->kernels,
                          std::back_inserter(used));
    }
    DDP_RETURN_IF_ERROR(kernels_.Load(used));
    return RecordExecutable(*gpu_, list, profiler_.get());
  }

  absl::StatusOr<BatchStats> Collect() override { return gpu_->Collect(); }

  DeviceTimes TakeTimes() override { return std::exchange(gpu_->times(), {}); }

  absl::Status EnableProfile() override {
    if (profiler_ != nullptr) return absl::OkStatus();
    DDP_ASSIGN_OR_RETURN(profiler_, Profiler::Open(*gpu_));
    return absl::OkStatus();
  }

  void ProfileInto(Profile* profile) override {
    if (profiler_ != nullptr) profiler_->SwitchTo(profile);
  }

  absl::StatusOr<Checksum> ChecksumOf(FloatPtr values, int64_t count) override {
    constexpr int64_t kMaxThreads = 1 << 15;
    constexpr int64_t kFewestValues = 256;  // For a thread.
    if (checksum_parts_ == nullptr)
      DDP_RETURN_IF_ERROR(gpu_->Allocate(checksum_parts_, 2 * kMaxThreads * sizeof(uint64_t)));
    const int64_t threads = std::min(count / kFewestValues + 1, kMaxThreads);
    auto* on_device = static_cast<uint64_t*>(checksum_parts_.get());
    DDP_RETURN_IF_ERROR(gpu_->AwaitIdle());  // A kernel's first launch must not follow a transfer.
    DDP_CUDA(Launch(ChecksumValues{values.In(gpu_->memory()), on_device, count, threads},
                    gpu_->main_stream()));
    std::vector<uint64_t> parts(2 * threads);
    DDP_RETURN_IF_ERROR(
        gpu_->Copy(parts.data(), on_device, std::ssize(parts) * int64_t{sizeof(uint64_t)}));
    const auto middle = parts.begin() + threads;
    return Checksum{std::reduce(parts.begin(), middle), std::reduce(middle, parts.end()) == 0};
  }

 private:
  std::unique_ptr<Gpu> gpu_;
  std::unique_ptr<Profiler> profiler_;
  DeviceMemory checksum_parts_;
  DeviceTraits traits_;
  CudnnPlanner cudnn_;
  KernelCache kernels_;
  int64_t reserved_bytes_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int index, int architecture,
                                                       DeviceTraits identity) {
  DDP_ASSIGN_OR_RETURN(std::unique_ptr<Gpu> gpu, Gpu::Open(index));
  identity.streams = kBranches;
  identity.queue_depth = kQueueDepth;
  identity.overlaps_transfers = true;
  identity.has_all_reduce = true;
  identity.has_checksums = true;
  identity.has_tf32 = true;
  return std::make_unique<CudaDevice>(std::move(gpu), std::move(identity), architecture);
}

}  // namespace ddp::engine::cuda
