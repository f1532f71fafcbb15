#pragma once

#include <optional>

#include "ddp/v1/rank.pb.h"
#include "worker/runtime/checkpoint/checkpoint_file.h"
#include "worker/runtime/elastic/state_shard.h"

namespace ddp::runtime {

// What a trainer has learned, as an ElasticSession moves it between ranks. One part is the same on
// every rank. The other, which a trainer need not have, is sharded.
class TrainState {
 public:
  virtual ~TrainState() = default;

  virtual v1::StateOffer Offer() const = 0;

  // Drops what it has, and goes back to a checkpoint or, with null, to the job's beginning.
  // DataLoss means that the checkpoint is damaged. If it lists shard files, Adopt follows.
  virtual absl::Status Restart(const SavedState* checkpoint) = 0;

  virtual absl::StatusOr<SavedState> SaveReplicated() = 0;
  // All that the ranks' shards must cover.
  virtual std::vector<Range> ShardedRanges() const { return {}; }
  virtual absl::Status ReadShard(Range /*range*/, std::span<std::byte> /*into*/) {
    return absl::InternalError("this state has no shards");
  }

  struct Delivery {
    v1::StateVersion version;
    // Absent if the rank has that part already, as the shard is then empty.
    std::optional<SavedState> replicated;
    StateShard shard;
    std::optional<v1::StateVersion> last_commit;
  };
  // Takes all of it at once.
  virtual absl::Status Adopt(Delivery delivery) = 0;
};

}  // namespace ddp::runtime
