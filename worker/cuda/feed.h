#pragma once

#include <memory>
#include <span>

#include "worker/cuda/gpu.h"

namespace ddp::cuda {

// A data set that fits stays on the GPU, and a launch sends only row numbers. A larger one is
// gathered into pinned buffers, and copied on a stream of its own while the previous step runs.
class CudaFeed : public Feed {
 public:
  static absl::StatusOr<std::unique_ptr<CudaFeed>> Open(Gpu& gpu, const Dataset& data,
                                                        int64_t most_samples, int64_t free_bytes);

  CudaFeed(Gpu& gpu, const Dataset& data, int64_t most_samples)
      : gpu_(gpu), data_(data), most_samples_(most_samples) {}

  // The same for every launch, as a graph's arguments must be.
  SampleSource source() const;

  // Makes `samples` the source's rows for the GPU's next launch.
  absl::Status Select(std::span<const int64_t> samples) const;

 private:
  template <typename T>
  absl::Status Upload(DeviceMemory& to, std::span<T> values);
  absl::Status OpenStaging();
  absl::Status Stage(std::span<const int64_t> samples, int64_t first_row) const;

  Gpu& gpu_;
  const Dataset& data_;
  int64_t most_samples_;
  DeviceMemory inputs_, labels_, rows_, mean_, deviation_;
  PinnedMemory pinned_rows_;
  // Only if the data does not fit.
  PinnedMemory pinned_inputs_, pinned_labels_;
  Stream copy_stream_;
  Event copied_;
};

}  // namespace ddp::cuda
