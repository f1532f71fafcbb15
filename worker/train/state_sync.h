#pragma once

#include <compare>
#include <functional>
#include <vector>

#include "worker/collective/membership.h"

namespace ddp {

// How far a rank's state has come. One from after a rollback beats any from before it.
struct Standing {
  int64_t rollbacks = 0;
  int64_t steps = 0;
  int64_t validations = 0;
  int64_t has_best_weights = 0;

  auto operator<=>(const Standing&) const = default;
};

// Who hands the state to whom when a generation begins.
struct Handover {
  Standing standing;  // The leader's.
  int leader = 0;
  // For the leader, every rank that is behind. For the others, themselves if they are.
  std::vector<int> behind;
};

// Every rank must call it. If nobody has trained yet, rank 0 calls `restore`, which may load a
// checkpoint, and returns its new standing.
absl::StatusOr<Handover> AgreeOnLeader(const Membership& membership, Standing own,
                                       const std::function<absl::StatusOr<Standing>()>& restore);

}  // namespace ddp
