#include "worker/engine/train/device_state.h"

#include "common/base/sampler.h"

namespace ddp::engine {

std::vector<Range> InBytes(std::vector<Range> values) {
  for (Range& range : values) range = {range.first * FloatPtr::kSize, range.end * FloatPtr::kSize};
  return values;
}

absl::Status DeviceState::ChangeLayout(const RankShard& layout) {
  DDP_RETURN_IF_ERROR(Park());
  layout_ = layout;
  return absl::OkStatus();
}

absl::Status DeviceState::Park() {
  if (placed_ && parked_.empty()) {
    DDP_ASSIGN_OR_RETURN(parked_, ReadShard());
  }
  placed_ = false;
  reserved_bytes_ = 0;
  return absl::OkStatus();
}

absl::Status DeviceState::Reserve(int64_t bytes) {
  if (bytes <= reserved_bytes_) return absl::OkStatus();
  DDP_RETURN_IF_ERROR(Park());
  DDP_RETURN_IF_ERROR(device_.Reserve({bytes}));
  for (const auto& [values, address] : layout_.weights)
    DDP_RETURN_IF_ERROR(device_.Write(
        address, std::span(workload_.model.weights()).subspan(values.first, values.size())));
  reserved_bytes_ = bytes;
  return absl::OkStatus();
}

std::vector<Range> DeviceState::Has() const {
  if (!parked_.empty()) return parked_.ranges();
  return placed_ ? InBytes(layout_.OwnedValues()) : std::vector<Range>();
}

absl::Status DeviceState::ForEachOwned(
    const std::vector<Range>& ranges,
    const std::function<absl::Status(Address, Range)>& visit) const {
  for (const PlacedRange& owned : layout_.owned) {
    const std::vector<Range> bytes = InBytes({owned.values});
    for (const Range both : Common(bytes, ranges))
      DDP_RETURN_IF_ERROR(visit(owned.address.address() + (both.first - bytes[0].first), both));
  }
  return absl::OkStatus();
}

absl::Status DeviceState::Read(Range range, std::span<std::byte> into) {
  if (!parked_.empty()) {
    std::copy_n(parked_.At(range).data(), range.size(), into.data());
    return absl::OkStatus();
  }
  return ForEachOwned({range}, [&](Address address, Range part) {
    return device_.ReadBytes(address, into.subspan(part.first - range.first, part.size()));
  });
}

absl::StatusOr<runtime::StateShard> DeviceState::ReadShard() {
  runtime::StateShard shard(Has());
  for (const Range range : shard.ranges()) DDP_RETURN_IF_ERROR(Read(range, shard.At(range)));
  return shard;
}

absl::StatusOr<std::vector<float>> DeviceState::ReadValues(int64_t count) {
  std::vector<float> values = InitialValues(count);
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(values));
  for (const Range range : Common(Has(), {{0, std::ssize(bytes)}}))
    DDP_RETURN_IF_ERROR(Read(range, bytes.subspan(range.first, range.size())));
  return values;
}

absl::StatusOr<Checksum> DeviceState::ChecksumOnDevice() {
  Checksum all;
  for (const auto& [values, address] : layout_.owned) {
    DDP_ASSIGN_OR_RETURN(const Checksum part, device_.ChecksumOf(address, values.size()));
    all = {MixWords(all.value, part.value), all.all_finite && part.all_finite};
  }
  return all;
}

std::vector<float> DeviceState::InitialValues(int64_t count) const {
  std::vector<float> values(count);
  const std::vector<float>& weights = workload_.model.weights();
  std::copy_n(weights.begin(), std::min(count, std::ssize(weights)), values.begin());
  return values;
}

absl::Status DeviceState::Place() {
  DDP_RETURN_IF_ERROR(ForEachOwned(parked_.ranges(), [&](Address address, Range part) {
    return device_.WriteBytes(address, parked_.At(part));
  }));
  parked_ = {};
  placed_ = true;
  return absl::OkStatus();
}

}  // namespace ddp::engine
