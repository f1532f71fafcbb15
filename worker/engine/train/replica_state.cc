// How a StepExecutor's values get to the host, to the device, and to other ranks.

#include "worker/engine/train/step_executor.h"

namespace ddp::engine {
namespace {

std::span<float> AsFloats(std::span<std::byte> bytes) {
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

std::vector<float> StepExecutor::InitialValues(int64_t count) const {
  std::vector<float> values(count);
  const std::vector<float>& weights = workload_.model.weights();
  std::copy_n(weights.begin(), std::min(count, std::ssize(weights)), values.begin());
  return values;
}

std::vector<Range> StepExecutor::Has() const {
  if (!parked_.empty()) return parked_.ranges();
  return placed_ ? sharding().OwnedBy(rank_) : std::vector<Range>();
}

absl::Status StepExecutor::Read(Range range, std::span<float> values) {
  if (!parked_.empty()) {
    std::ranges::copy(parked_.At(range), values.begin());
    return absl::OkStatus();
  }
  for (const PlacedRange& span : shard().owned) {
    for (const Range both : Common({span.values}, {range}))
      DDP_RETURN_IF_ERROR(device_.Read(span.address + both.first - span.values.first,
                                       values.subspan(both.first - range.first, both.size())));
  }
  return absl::OkStatus();
}

absl::StatusOr<StateShard> StepExecutor::ReadPieces() {
  StateShard pieces(Has());
  for (const Range range : pieces.ranges()) DDP_RETURN_IF_ERROR(Read(range, pieces.At(range)));
  return pieces;
}

absl::StatusOr<std::vector<float>> StepExecutor::ReadValues(int64_t count) {
  std::vector<float> values = InitialValues(count);
  for (const Range range : Common(Has(), {{0, count}}))
    DDP_RETURN_IF_ERROR(Read(range, std::span(values).subspan(range.first, range.size())));
  return values;
}

absl::Status StepExecutor::PlaceValues() {
  for (const PlacedRange& span : shard().owned) {
    for (const Range both : Common({span.values}, parked_.ranges()))
      DDP_RETURN_IF_ERROR(
          device_.Write(span.address + both.first - span.values.first, parked_.At(both)));
  }
  parked_ = {};
  placed_ = true;
  return absl::OkStatus();
}

absl::Status StepExecutor::AllGather(std::span<std::byte> all) {
  const int ranks = sharding().ranks();
  if (ranks == 1) return absl::OkStatus();
  const int64_t each = std::ssize(AsFloats(all)) / ranks;
  Exchange exchange;
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer == rank_) continue;
    exchange.sends.push_back({peer, staging() + rank_ * each, each});
    exchange.receives.push_back({peer, staging() + peer * each, each});
  }
  DDP_RETURN_IF_ERROR(device_.Write(staging(), AsFloats(all)));
  DDP_RETURN_IF_ERROR(device_.Transfer(exchange));
  return device_.Read(staging(), AsFloats(all));
}

absl::Status StepExecutor::Spread(int from, const std::vector<int>& to, std::span<std::byte> data) {
  const std::span<float> floats = AsFloats(data);
  for (int64_t index = 0; index < DivideUp(std::ssize(floats), StepPlanner::kStagingFloats);
       ++index) {
    const Range piece = Piece({0, std::ssize(floats)}, StepPlanner::kStagingFloats, index);
    const std::span<float> part = floats.subspan(piece.first, piece.size());
    if (rank_ == from) {
      Exchange exchange;
      for (const int peer : to) exchange.sends.push_back({peer, staging(), piece.size()});
      DDP_RETURN_IF_ERROR(device_.Write(staging(), part));
      DDP_RETURN_IF_ERROR(device_.Transfer(exchange));
    } else {
      DDP_RETURN_IF_ERROR(device_.Transfer({.receives = {{from, staging(), piece.size()}}}));
      DDP_RETURN_IF_ERROR(device_.Read(staging(), part));
    }
  }
  return absl::OkStatus();
}

// All ranks go through the transfers in one order, so none waits for one that waits for it.
absl::Status StepExecutor::Redistribute(const std::vector<std::vector<Range>>& has,
                                        const std::vector<std::vector<Range>>& needs,
                                        StateShard& own) {
  const int ranks = sharding().ranks();
  std::vector<float> outgoing;
  for (int to = 0; to < ranks; ++to) {
    std::vector<Range> missing = needs[to];
    for (int from = to; from < to + ranks && !missing.empty(); ++from) {
      const int source = from % ranks;
      const std::vector<Range> found = Common(missing, has[source]);
      missing = Without(missing, found);
      if (rank_ != to && rank_ != source) continue;
      for (const Range range : found) {
        for (int64_t index = 0; index < DivideUp(range.size(), StepPlanner::kStagingFloats);
             ++index) {
          const Range part = Piece(range, StepPlanner::kStagingFloats, index);
          outgoing.resize(part.size());
          const std::span<float> values = rank_ == to ? own.At(part) : std::span(outgoing);
          if (rank_ == source) DDP_RETURN_IF_ERROR(Read(part, values));
          if (source != to)
            DDP_RETURN_IF_ERROR(Spread(source, {to}, std::as_writable_bytes(values)));
        }
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
