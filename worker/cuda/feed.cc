#include "worker/cuda/feed.h"

#include <cstring>
#include <numeric>

namespace ddp::cuda {
namespace {

constexpr int64_t kLabelBytes = sizeof(int32_t);
constexpr int64_t kRowBytes = sizeof(int64_t);

std::byte* Bytes(void* start) { return static_cast<std::byte*>(start); }

}  // namespace

absl::StatusOr<std::unique_ptr<CudaFeed>> CudaFeed::Open(Gpu& gpu, const Dataset& data,
                                                         int64_t most_samples, int64_t free_bytes) {
  auto feed = std::make_unique<CudaFeed>(gpu, data, most_samples);
  DDP_RETURN_IF_ERROR(feed->Upload(feed->mean_, std::span(data.mean)));
  DDP_RETURN_IF_ERROR(feed->Upload(feed->deviation_, std::span(data.deviation)));
  DDP_RETURN_IF_ERROR(gpu.Allocate(feed->rows_, most_samples * kRowBytes));
  DDP_CUDA(cudaHostAlloc(Into(feed->pinned_rows_), kQueueDepth * most_samples * kRowBytes,
                         cudaHostAllocDefault));
  // Most of the memory is left for the model.
  if (data.size() * data.sample_bytes() > free_bytes / 4 &&
      data.size() > kQueueDepth * most_samples) {
    DDP_RETURN_IF_ERROR(feed->OpenStaging());
  } else {
    DDP_RETURN_IF_ERROR(feed->Upload(feed->inputs_, data.inputs.bytes()));
    DDP_RETURN_IF_ERROR(feed->Upload(feed->labels_, std::span(data.labels)));
  }
  return feed;
}

template <typename T>
absl::Status CudaFeed::Upload(DeviceMemory& to, std::span<T> values) {
  DDP_RETURN_IF_ERROR(gpu_.Allocate(to, values.size_bytes()));
  return gpu_.Copy(to.get(), values.data(), values.size_bytes());
}

absl::Status CudaFeed::OpenStaging() {
  const int64_t rows = kQueueDepth * most_samples_;
  DDP_RETURN_IF_ERROR(gpu_.Allocate(inputs_, rows * data_.sample_bytes()));
  DDP_RETURN_IF_ERROR(gpu_.Allocate(labels_, rows * kLabelBytes));
  DDP_CUDA(cudaHostAlloc(Into(pinned_inputs_), rows * data_.sample_bytes(), cudaHostAllocDefault));
  DDP_CUDA(cudaHostAlloc(Into(pinned_labels_), rows * kLabelBytes, cudaHostAllocDefault));
  DDP_CUDA(cudaStreamCreateWithFlags(Into(copy_stream_), cudaStreamNonBlocking));
  return CreateEvent(copied_);
}

SampleSource CudaFeed::source() const {
  return {inputs_.get(),
          static_cast<const int32_t*>(labels_.get()),
          static_cast<const int64_t*>(rows_.get()),
          static_cast<const float*>(mean_.get()),
          static_cast<const float*>(deviation_.get()),
          static_cast<int32_t>(data_.mean.size()),
          data_.is_bytes};
}

// The launch that last used this slot has been collected, so its buffers are free.
absl::Status CudaFeed::Select(std::span<const int64_t> samples) const {
  if (samples.empty()) return absl::OkStatus();
  const int64_t first_row = gpu_.next_slot() * most_samples_;
  int64_t* rows = static_cast<int64_t*>(pinned_rows_.get()) + first_row;
  if (copy_stream_ == nullptr) {
    std::copy(samples.begin(), samples.end(), rows);
  } else {
    std::iota(rows, rows + samples.size(), first_row);
    DDP_RETURN_IF_ERROR(Stage(samples, first_row));
  }
  DDP_CUDA(cudaMemcpyAsync(rows_.get(), rows, samples.size_bytes(), cudaMemcpyHostToDevice,
                           gpu_.main_stream()));
  return absl::OkStatus();
}

absl::Status CudaFeed::Stage(std::span<const int64_t> samples, int64_t first_row) const {
  const auto stage = [&](const void* all, void* pinned, void* device, int64_t size) {
    std::byte* start = Bytes(pinned) + first_row * size;
    for (int64_t i = 0; i < std::ssize(samples); ++i) {
      std::memcpy(start + i * size, static_cast<const std::byte*>(all) + samples[i] * size, size);
    }
    return ToStatus(cudaMemcpyAsync(Bytes(device) + first_row * size, start, samples.size() * size,
                                    cudaMemcpyHostToDevice, copy_stream_.get()),
                    "cudaMemcpyAsync");
  };
  DDP_RETURN_IF_ERROR(
      stage(data_.inputs.as<void>(), pinned_inputs_.get(), inputs_.get(), data_.sample_bytes()));
  DDP_RETURN_IF_ERROR(stage(data_.labels.data(), pinned_labels_.get(), labels_.get(), kLabelBytes));
  DDP_CUDA(cudaEventRecord(copied_.get(), copy_stream_.get()));
  DDP_CUDA(cudaStreamWaitEvent(gpu_.main_stream(), copied_.get(), 0));
  return absl::OkStatus();
}

}  // namespace ddp::cuda
