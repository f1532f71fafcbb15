#include "worker/engine/data/loader.h"

#include <numeric>

#include "common/base/sampler.h"
#include "common/base/text.h"
#include "worker/engine/data/parallel.h"

namespace ddp::engine {

absl::StatusOr<std::unique_ptr<Loader>> Loader::Open(const Dataset& data, int64_t max_samples,
                                                     int threads) {
  auto loader = std::make_unique<Loader>(data, max_samples, threads);
  Table& table = loader->table_;
  table.changes = !data.IsPlain();
  table.rows = table.changes ? 2 * max_samples : data.stored_rows();
  for (const Field& field : data.fields()) {
    Column& column = table.columns.emplace_back(field.column);
    column.data = field.array.start;
    if (!table.changes) continue;
    const int64_t bytes = table.rows * column.row_bytes();
    if (bytes > MemoryLimitBytes()) {
      return BadInput(field.name, ": two batches take ", FormatBytes(bytes),
                      ", and this worker has ", FormatBytes(MemoryLimitBytes()),
                      ". Lower global_batch, or crop the samples.");
    }
    DDP_ASSIGN_OR_RETURN(loader->buffers_.emplace_back(), Pages::Allocate(bytes));
    column.data = loader->buffers_.back().as<std::byte>();
  }
  return loader;
}

absl::StatusOr<std::span<const int64_t>> Loader::Take(const Batch& batch) {
  rows_.resize(batch.samples.size());
  if (!table_.changes) {
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i] = data_.RowOf(batch.samples[i]);
    return rows_;
  }
  const bool ready = ahead_.valid() && ahead_.get().ok() && expected_ == batch;
  if (!ready) DDP_RETURN_IF_ERROR(Fill(batch, next_row_));
  std::iota(rows_.begin(), rows_.end(), std::exchange(next_row_, max_samples_ - next_row_));
  return rows_;
}

void Loader::Prefetch(Batch batch) {
  if (ahead_.valid()) ahead_.wait();
  expected_ = std::move(batch);
  ahead_ = std::async(std::launch::async, [this] { return Fill(expected_, next_row_); });
}

absl::Status Loader::Fill(const Batch& batch, int64_t first_row) {
  std::vector<absl::Status> results(batch.samples.size());
  InParallel(std::ssize(results), threads_, [&](int64_t i) {
    std::vector<std::byte*> rows;
    for (size_t field = 0; field < buffers_.size(); ++field) {
      rows.push_back(buffers_[field].as<std::byte>() +
                     (first_row + i) * table_.columns[field].row_bytes());
    }
    const int64_t sample = batch.samples[i];
    results[i] = data_.Read(
        sample, batch.key ? std::optional(MixWords(*batch.key, sample)) : std::nullopt, rows);
  });
  for (const absl::Status& result : results) DDP_RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

}  // namespace ddp::engine
