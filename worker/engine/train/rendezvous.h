#pragma once

#include <compare>
#include <functional>
#include <map>
#include <vector>

#include "worker/runtime/comm/membership.h"

namespace ddp::engine {

// How far a rank's state has come. One from after a rollback beats any from before it.
struct StateVersion {
  int64_t rollbacks = 0;
  int64_t steps = 0;
  int64_t validations = 0;
  int64_t has_best_weights = 0;

  auto operator<=>(const StateVersion&) const =
      default;  // NOLINT(modernize-use-nullptr): no pointer.
};

// Who hands the state to whom when a generation begins.
struct RecoveryPlan {
  StateVersion standing;  // The leader's.
  int leader = 0;
  // For the leader, every rank that is behind. For the others, themselves if they are.
  std::vector<int> behind;
};

// Every rank must call it. If nobody has trained yet, rank 0 calls `restore`, which may load a
// checkpoint, and returns its new standing.
absl::StatusOr<RecoveryPlan> AgreeOnLeader(
    const runtime::Membership& membership, StateVersion own,
    const std::function<absl::StatusOr<StateVersion>()>& restore);

// The same where ranks have only pieces of the state.
struct Reassembly {
  RecoveryPlan handover;                // Of all but the values.
  std::vector<std::vector<Range>> has;  // By rank, the pieces that count.
};

// Takes the latest step of which the ranks have all that is `needed`. Without one, rank 0 calls
// `restore` with the furthest step that any had reached, and then has it all.
absl::StatusOr<Reassembly> AgreeOnPieces(
    const runtime::Membership& membership, StateVersion own, const std::vector<Range>& has,
    const std::vector<Range>& needed,
    const std::function<absl::StatusOr<StateVersion>(int64_t)>& restore);

// Every rank must call it, with Device::Engines(). It fails on all if two chose differently.
absl::Status AgreeOnEngines(const runtime::Membership& membership,
                            const std::map<std::string, std::string>& own);

// Rank 0 gets every rank's letter, and the others get none.
absl::StatusOr<std::vector<std::string>> GatherLetters(const runtime::Membership& membership,
                                                       const std::string& own);
// Spaces separate them.
absl::StatusOr<std::vector<int64_t>> NumbersIn(const std::string& letter, size_t at_least);

}  // namespace ddp::engine
