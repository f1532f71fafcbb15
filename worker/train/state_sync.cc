#include "worker/train/state_sync.h"

#include <algorithm>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

namespace ddp {
namespace {

constexpr size_t kStandingNumbers = 4;

std::string InWords(const Standing& standing) {
  return absl::StrJoin(
      {standing.rollbacks, standing.steps, standing.validations, standing.has_best_weights}, " ");
}

Standing StandingIn(const std::vector<int64_t>& numbers) {
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

// A letter here is a list of numbers that begins with a standing.
absl::StatusOr<std::vector<int64_t>> ReceiveNumbers(const Membership& membership, int peer,
                                                    size_t at_least) {
  DDP_ASSIGN_OR_RETURN(const std::string letter, membership.mailbox->Receive(peer));
  std::vector<int64_t> numbers;
  for (const absl::string_view word : absl::StrSplit(letter, ' ', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back()))
      return PeerLost("it sent a garbled letter");
  }
  if (numbers.size() < at_least) return PeerLost("it sent a short letter");
  return numbers;
}

}  // namespace

absl::StatusOr<Handover> AgreeOnLeader(const Membership& membership, Standing own,
                                       const std::function<absl::StatusOr<Standing>()>& restore) {
  if (membership.rank != 0) {
    membership.mailbox->Send(0, InWords(own));
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> verdict,
                         ReceiveNumbers(membership, 0, kStandingNumbers + 1));
    return Handover{StandingIn(verdict),
                    static_cast<int>(verdict[kStandingNumbers]),
                    {verdict.begin() + kStandingNumbers + 1, verdict.end()}};
  }
  std::vector<Standing> all = {own};
  for (int peer = 1; peer < membership.size; ++peer) {
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> theirs,
                         ReceiveNumbers(membership, peer, kStandingNumbers));
    all.push_back(StandingIn(theirs));
  }
  if (*std::max_element(all.begin(), all.end()) == Standing()) {
    DDP_ASSIGN_OR_RETURN(all[0], restore());
  }
  const auto best = std::max_element(all.begin(), all.end());
  const auto verdict_for = [&](int rank) {
    Handover handover = {*best, static_cast<int>(best - all.begin())};
    const Range concerned =
        rank == handover.leader ? Range{0, membership.size} : Range{rank, rank + 1};
    for (int64_t other = concerned.first; other < concerned.end; ++other) {
      if (all[other] != *best) handover.behind.push_back(static_cast<int>(other));
    }
    return handover;
  };
  for (int peer = 1; peer < membership.size; ++peer) {
    const Handover verdict = verdict_for(peer);
    membership.mailbox->Send(peer, absl::StrCat(InWords(*best), " ", verdict.leader, " ",
                                                absl::StrJoin(verdict.behind, " ")));
  }
  return verdict_for(0);
}

}  // namespace ddp
