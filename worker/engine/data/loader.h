#pragma once

#include <future>

#include "worker/engine/data/dataset.h"

namespace ddp::engine {

// Some samples, and the key of their augmentation: that of the epoch, or none.
struct Batch {
  std::vector<int64_t> samples;
  std::optional<uint64_t> key;

  bool operator==(const Batch&) const = default;
};

// Puts batches where a device can read them. Plain data is read in its file. Other data is decoded
// into one half of a buffer while the device reads the other.
class Loader {
 public:
  // `data` must outlive it.
  static absl::StatusOr<std::unique_ptr<Loader>> Open(const Dataset& data, int64_t max_samples,
                                                      int threads);
  Loader(const Dataset& data, int64_t max_samples, int threads)
      : data_(data), max_samples_(max_samples), threads_(threads) {}

  const Table& table() const { return table_; }
  // The rows of the table that hold the batch, until the next Take.
  absl::StatusOr<std::span<const int64_t>> Take(const Batch& batch);
  // Starts on what the next Take will probably ask for.
  void Prefetch(Batch batch);

 private:
  absl::Status Fill(const Batch& batch, int64_t first_row);

  const Dataset& data_;
  const int64_t max_samples_;
  const int threads_;
  Table table_;
  std::vector<Pages> buffers_;
  std::vector<int64_t> rows_;
  int64_t next_row_ = 0;
  Batch expected_;
  std::future<absl::Status> ahead_;  // Last, so that it ends before what it uses.
};

}  // namespace ddp::engine
