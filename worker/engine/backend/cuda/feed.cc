#include "worker/engine/backend/cuda/feed.h"

#include <cstring>
#include <numeric>

namespace ddp::engine::cuda {
namespace {

constexpr int64_t kRowBytes = sizeof(int64_t);

std::byte* Bytes(void* start) { return static_cast<std::byte*>(start); }

}  // namespace

absl::StatusOr<std::unique_ptr<CudaFeed>> CudaFeed::Open(Gpu& gpu, const Table& table,
                                                         int64_t max_rows, int64_t free_bytes) {
  auto feed = std::make_unique<CudaFeed>(gpu, table, max_rows);
  const int64_t in_flight = kQueueDepth * max_rows;
  DDP_RETURN_IF_ERROR(gpu.Allocate(feed->rows_, max_rows * kRowBytes));
  DDP_CUDA(cudaHostAlloc(Into(feed->pinned_rows_), in_flight * kRowBytes, cudaHostAllocDefault));
  int64_t bytes = 0;
  for (const Column& column : table.columns) bytes += table.rows * column.row_bytes();
  // Most of the memory is left for the model.
  const bool staged = table.changes || (bytes > free_bytes / 4 && table.rows > in_flight);
  for (const Column& column : table.columns) {
    ColumnMemory& memory = feed->columns_.emplace_back();
    DDP_RETURN_IF_ERROR(gpu.Upload(memory.mean, std::as_bytes(std::span(column.mean))));
    DDP_RETURN_IF_ERROR(gpu.Upload(memory.deviation, std::as_bytes(std::span(column.deviation))));
    if (staged) {
      DDP_RETURN_IF_ERROR(gpu.Allocate(memory.data, in_flight * column.row_bytes()));
      DDP_CUDA(
          cudaHostAlloc(Into(memory.pinned), in_flight * column.row_bytes(), cudaHostAllocDefault));
    } else {
      DDP_RETURN_IF_ERROR(gpu.Upload(
          memory.data, {column.data, static_cast<size_t>(table.rows * column.row_bytes())}));
    }
  }
  if (staged) {
    DDP_CUDA(cudaStreamCreateWithFlags(Into(feed->copy_stream_), cudaStreamNonBlocking));
    DDP_RETURN_IF_ERROR(CreateEvent(feed->copied_));
  }
  return feed;
}

std::vector<SampleSource> CudaFeed::Sources() const {
  std::vector<SampleSource> sources;
  for (size_t i = 0; i < columns_.size(); ++i) {
    const Column& column = table_.columns[i];
    sources.push_back({columns_[i].data.get(), static_cast<const int64_t*>(rows_.get()),
                       static_cast<const float*>(columns_[i].mean.get()),
                       static_cast<const float*>(columns_[i].deviation.get()),
                       static_cast<int32_t>(column.mean.size()), column.is_bytes, column.full_scale,
                       static_cast<int32_t>(column.size)});
  }
  return sources;
}

// The launch that last used this slot has been collected, so its buffers are free.
absl::Status CudaFeed::Select(std::span<const int64_t> selected) const {
  if (selected.empty()) return absl::OkStatus();
  const int64_t first_row = gpu_.next_slot() * max_rows_;
  int64_t* rows = static_cast<int64_t*>(pinned_rows_.get()) + first_row;
  if (copy_stream_ == nullptr) {
    std::copy(selected.begin(), selected.end(), rows);
  } else {
    std::iota(rows, rows + selected.size(), first_row);
    DDP_RETURN_IF_ERROR(Stage(selected, first_row));
  }
  DDP_CUDA(cudaMemcpyAsync(rows_.get(), rows, selected.size_bytes(), cudaMemcpyHostToDevice,
                           gpu_.main_stream()));
  return absl::OkStatus();
}

absl::Status CudaFeed::Stage(std::span<const int64_t> selected, int64_t first_row) const {
  for (size_t index = 0; index < columns_.size(); ++index) {
    const Column& column = table_.columns[index];
    const int64_t size = column.row_bytes();
    std::byte* start = Bytes(columns_[index].pinned.get()) + first_row * size;
    for (int64_t i = 0; i < std::ssize(selected); ++i)
      std::memcpy(start + i * size, column.data + selected[i] * size, size);
    DDP_CUDA(cudaMemcpyAsync(Bytes(columns_[index].data.get()) + first_row * size, start,
                             selected.size() * size, cudaMemcpyHostToDevice, copy_stream_.get()));
  }
  DDP_CUDA(cudaEventRecord(copied_.get(), copy_stream_.get()));
  DDP_CUDA(cudaStreamWaitEvent(gpu_.main_stream(), copied_.get(), 0));
  return absl::OkStatus();
}

}  // namespace ddp::engine::cuda
