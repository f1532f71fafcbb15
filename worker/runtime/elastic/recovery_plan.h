#pragma once

#include <optional>
#include <tuple>

#include "ddp/v1/rank.pb.h"
#include "worker/runtime/elastic/state_shard.h"

namespace ddp::runtime {

// What becomes of a rank whose state is older than another's.
enum class CommitRule {
  // It is given the newer state. The engine can take one at any time, and redo a step.
  kRedo,
  // It starts again, unless the result that it holds is one that the others have committed. A
  // script cannot be moved to another place in its code.
  kBarrier,
};

// Versions compare as these do.
inline auto OrderOf(const v1::StateVersion& version) {
  return std::tuple(version.rollbacks(), version.step(), version.phase());
}

// Who has the job's state as a generation begins, and who is to get it. Lists of ranks are sorted.
struct RecoveryPlan {
  // The newest of which the ranks have all parts. Without one, all are receivers or refused.
  std::optional<v1::StateVersion> version;
  std::vector<int> holders;
  std::vector<int> receivers;
  std::vector<int> stranded;  // They must start again.
  std::vector<int> refused;   // Their description is not the source's.
  ShardMap shards;            // Those that belong to `version`.

  // The rank that hands the state to the receivers.
  int source() const { return holders.empty() ? 0 : holders[0]; }
};

// `offers` are by rank. `sharded` is all that the shards of a complete state cover.
RecoveryPlan PlanRecovery(std::span<const v1::StateOffer> offers, const std::vector<Range>& sharded,
                          CommitRule rule);

}  // namespace ddp::runtime
