#pragma once

#include "worker/engine/parallel/sharding_plan.h"
#include "worker/runtime/elastic/state_shard.h"

namespace ddp::engine {

// Where these of a TrainingState's values lie among its bytes.
std::vector<Range> InBytes(std::vector<Range> values);

// The weights and the optimizer's vectors that a rank owns. They are on its device or, while that
// is being laid out anew, parked on the host. Ranges are in bytes.
class DeviceState {
 public:
  DeviceState(Device& device, const Workload& workload) : device_(device), workload_(workload) {}

  // Gives the device's memory another layout. What it owned is parked until Place.
  absl::Status ChangeLayout(const RankShard& layout);
  // Makes the device's memory at least this large. That may park the values too.
  absl::Status Reserve(int64_t bytes);
  int64_t reserved_bytes() const { return reserved_bytes_; }

  // None if it has only the model's own weights.
  std::vector<Range> Has() const;
  // From wherever they are now.
  absl::Status Read(Range range, std::span<std::byte> into);
  absl::StatusOr<runtime::StateShard> ReadShard();
  // The first `count` values, with the initial ones for what it does not have.
  absl::StatusOr<std::vector<float>> ReadValues(int64_t count);
  // Of what it owns, once that is placed.
  absl::StatusOr<Checksum> ChecksumOnDevice();
  std::vector<float> InitialValues(int64_t count) const;

  // Parks these in place of what it has.
  void Set(runtime::StateShard shard) { parked_ = std::move(shard); }
  // Moves the parked values that it owns to the device.
  absl::Status Place();

 private:
  absl::Status Park();
  // Calls visit(address, range) for what the layout owns of `ranges`.
  absl::Status ForEachOwned(const std::vector<Range>& ranges,
                            const std::function<absl::Status(Address, Range)>& visit) const;

  Device& device_;
  const Workload& workload_;
  RankShard layout_;
  runtime::StateShard parked_;
  bool placed_ = false;  // Whether the device has the values.
  int64_t reserved_bytes_ = 0;
};

}  // namespace ddp::engine
