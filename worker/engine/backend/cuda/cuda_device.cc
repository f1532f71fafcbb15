#include "worker/engine/backend/cuda/cuda_device.h"

#include "worker/engine/backend/cuda/executable.h"
#include "worker/engine/backend/cuda/feed.h"
#include "worker/engine/backend/cuda/fusion/kernel_cache.h"
#include "worker/engine/backend/cuda/lower/lower.h"

namespace ddp::engine::cuda {
namespace {

// Kept back for what the libraries and the graphs allocate on first use.
constexpr int64_t kHeadroom = int64_t{768} << 20;

class CudaDevice : public Device {
 public:
  CudaDevice(std::unique_ptr<Gpu> gpu, DeviceTraits traits, int architecture)
      : gpu_(std::move(gpu)),
        traits_(std::move(traits)),
        cudnn_(gpu_->LaneAt(0)->cudnn),
        kernels_(architecture) {}
  ~CudaDevice() override { gpu_->Disconnect(); }  // Its graphs use the plans and the kernels.

  const DeviceTraits& traits() const override { return traits_; }

  absl::StatusOr<std::string> Join(const runtime::Membership& membership) override {
    DDP_RETURN_IF_ERROR(gpu_->Connect(membership));
    return membership.size == 1 ? "none" : "NCCL";
  }

  void Leave() override { gpu_->Disconnect(); }

  absl::StatusOr<std::unique_ptr<Program>> Compile(const Graph& graph) override {
    DDP_ASSIGN_OR_RETURN(auto program, Lower(graph, {cudnn_, gpu_->cublas()}));
    DDP_RETURN_IF_ERROR(
        gpu_->Upload(program->constants, std::as_bytes(std::span(program->graph.constants))));
    return program;
  }

  std::map<std::string, std::string> Engines() const override { return cudnn_.Engines(); }

  absl::StatusOr<std::unique_ptr<Feed>> OpenFeed(const Table& table, int64_t most_rows) override {
    DDP_ASSIGN_OR_RETURN(const int64_t free, FreeBytes());
    return CudaFeed::Open(*gpu_, table, most_rows, free);
  }

  absl::StatusOr<int64_t> FreeBytes() override {
    size_t free = 0;
    size_t total = 0;
    DDP_CUDA(cudaMemGetInfo(&free, &total));
    const int64_t headroom = std::min(kHeadroom, static_cast<int64_t>(total) / 8);
    return std::max<int64_t>(static_cast<int64_t>(free) + reserved_bytes_ - headroom, 0);
  }

  absl::Status Reserve(Address end) override {
    reserved_bytes_ = end * int64_t{sizeof(float)};
    return gpu_->Reserve(end);
  }

  absl::Status Write(Address to, std::span<const float> values) override {
    return gpu_->Copy(gpu_->memory() + to, values.data(), values.size_bytes());
  }

  absl::Status Read(Address from, std::span<float> values) override {
    return gpu_->Copy(values.data(), gpu_->memory() + from, values.size_bytes());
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
    return RecordExecutable(*gpu_, list);
  }

  absl::StatusOr<BatchStats> Collect() override { return gpu_->Collect(); }

  absl::Status Transfer(const Exchange& exchange) override { return gpu_->Transfer(exchange); }

  DeviceTimes TakeTimes() override { return std::exchange(gpu_->times(), {}); }

 private:
  std::unique_ptr<Gpu> gpu_;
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
  identity.has_reduced_precision = true;
  return std::make_unique<CudaDevice>(std::move(gpu), std::move(identity), architecture);
}

}  // namespace ddp::engine::cuda
