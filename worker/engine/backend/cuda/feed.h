#pragma once

#include <memory>
#include <span>

#include "worker/engine/backend/cuda/gpu.h"

namespace ddp::engine::cuda {

// A table that fits and does not change stays on the GPU, and a launch sends only row numbers.
// Another is gathered into pinned buffers, and copied on a stream of its own while the previous
// step runs.
class CudaFeed : public Feed {
 public:
  static absl::StatusOr<std::unique_ptr<CudaFeed>> Open(Gpu& gpu, const Table& table,
                                                        int64_t max_rows, int64_t free_bytes);

  CudaFeed(Gpu& gpu, const Table& table, int64_t max_rows)
      : gpu_(gpu), table_(table), max_rows_(max_rows) {}

  // One for each column. They are the same for every launch, as a graph's arguments must be.
  std::vector<SampleSource> Sources() const;

  // Makes these the sources' rows for the GPU's next launch.
  absl::Status Select(std::span<const int64_t> selected) const;

 private:
  struct ColumnMemory {
    DeviceMemory data, mean, deviation;
    PinnedMemory pinned;  // Only if it is staged.
  };

  absl::Status Stage(std::span<const int64_t> selected, int64_t first_row) const;

  Gpu& gpu_;
  const Table& table_;
  int64_t max_rows_;
  std::vector<ColumnMemory> columns_;
  DeviceMemory rows_;
  PinnedMemory pinned_rows_;
  // Only if it is staged.
  Stream copy_stream_;
  Event copied_;
};

}  // namespace ddp::engine::cuda
