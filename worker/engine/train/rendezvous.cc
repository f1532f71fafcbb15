#include "worker/engine/train/rendezvous.h"

#include <algorithm>
#include <map>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "worker/engine/parallel/state_shard.h"

namespace ddp::engine {
namespace {

constexpr size_t kStandingNumbers = 4;

std::string InWords(const StateVersion& standing) {
  return absl::StrJoin(
      {standing.rollbacks, standing.steps, standing.validations, standing.has_best_weights}, " ");
}

StateVersion StandingIn(const std::vector<int64_t>& numbers) {
  return {numbers[0], numbers[1], numbers[2], numbers[3]};
}

// A letter here is a list of numbers that begins with a standing.

struct Stock {
  StateVersion standing;
  std::vector<Range> has;

  auto Progress() const { return std::pair(standing.rollbacks, standing.steps); }
};

std::string InWords(const Stock& stock) {
  std::string text = InWords(stock.standing);
  for (const Range range : stock.has) absl::StrAppend(&text, " ", range.first, " ", range.end);
  return text;
}

absl::StatusOr<std::vector<Stock>> StocksIn(const std::vector<std::string>& letters) {
  std::vector<Stock> stocks;
  for (const std::string& letter : letters) {
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> numbers, NumbersIn(letter, kStandingNumbers));
    stocks.push_back({StandingIn(numbers)});
    for (size_t at = kStandingNumbers; at + 1 < numbers.size(); at += 2)
      stocks.back().has.push_back({numbers[at], numbers[at + 1]});
  }
  return stocks;
}

// The rank that is furthest among those whose step is complete, or -1.
int FurthestComplete(const std::vector<Stock>& stocks, const std::vector<Range>& needed) {
  std::map<std::pair<int64_t, int64_t>, std::vector<Range>> by_step;
  for (const Stock& stock : stocks)
    by_step[stock.Progress()].insert(by_step[stock.Progress()].end(), stock.has.begin(),
                                     stock.has.end());
  std::erase_if(by_step, [&](const auto& entry) {
    return entry.first.second == 0 || !Without(needed, Merged(entry.second)).empty();
  });
  int best = -1;
  for (int rank = 0; rank < std::ssize(stocks); ++rank) {
    if (by_step.contains(stocks[rank].Progress()) &&
        (best < 0 || stocks[rank].standing > stocks[best].standing))
      best = rank;
  }
  return best;
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> NumbersIn(const std::string& letter, size_t at_least) {
  std::vector<int64_t> numbers;
  for (const absl::string_view word : absl::StrSplit(letter, ' ', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(word, &numbers.emplace_back()))
      return runtime::PeerLost("it sent a garbled letter");
  }
  if (numbers.size() < at_least) return runtime::PeerLost("it sent a short letter");
  return numbers;
}

absl::StatusOr<std::vector<std::string>> GatherLetters(const runtime::Membership& membership,
                                                       const std::string& own) {
  std::vector<std::string> letters;
  if (membership.rank != 0) return membership.mailbox->Send(0, own), letters;
  letters.push_back(own);
  for (int peer = 1; peer < membership.size; ++peer) {
    DDP_ASSIGN_OR_RETURN(letters.emplace_back(), membership.mailbox->Receive(peer));
  }
  return letters;
}

absl::Status AgreeOnEngines(const runtime::Membership& membership,
                            const std::map<std::string, std::string>& own) {
  DDP_ASSIGN_OR_RETURN(
      const std::vector<std::string> letters,
      GatherLetters(membership, absl::StrJoin(own, "\n", absl::PairFormatter("\t"))));
  std::map<std::string, std::pair<int, std::string>> first_choices;
  std::string difference;
  for (int rank = 0; rank < std::ssize(letters); ++rank) {
    for (const absl::string_view line : absl::StrSplit(letters[rank], '\n', absl::SkipEmpty())) {
      const auto [problem, engine] =
          std::pair<std::string, std::string>(absl::StrSplit(line, '\t'));
      const auto& [other, theirs] = first_choices.try_emplace(problem, rank, engine).first->second;
      if (theirs != engine)
        difference = absl::StrCat("for the ", problem, ", cuDNN chose ", theirs, " on rank ", other,
                                  " but ", engine, " on rank ", rank);
    }
  }
  DDP_ASSIGN_OR_RETURN(difference, membership.Broadcast(difference));
  if (difference.empty()) return absl::OkStatus();
  return BadInput(difference,
                  ", which gives other bits. Install the same cuDNN and NVRTC on both "
                  "hosts, or set mix_fingerprints: true.");
}

absl::StatusOr<Reassembly> AgreeOnPieces(
    const runtime::Membership& membership, StateVersion own, const std::vector<Range>& has,
    const std::vector<Range>& needed,
    const std::function<absl::StatusOr<StateVersion>(int64_t)>& restore) {
  DDP_ASSIGN_OR_RETURN(std::vector<std::string> letters,
                       GatherLetters(membership, InWords(Stock{own, has})));
  DDP_ASSIGN_OR_RETURN(std::vector<Stock> stocks, StocksIn(letters));
  if (membership.rank == 0 && FurthestComplete(stocks, needed) < 0) {
    int64_t furthest = 0;
    for (const Stock& stock : stocks) furthest = std::max(furthest, stock.standing.steps);
    DDP_ASSIGN_OR_RETURN(const StateVersion restored, restore(furthest));
    letters[0] = InWords(Stock{restored, needed});
  }
  DDP_ASSIGN_OR_RETURN(const std::string all, membership.Broadcast(absl::StrJoin(letters, "\n")));
  DDP_ASSIGN_OR_RETURN(stocks, StocksIn(absl::StrSplit(all, '\n')));
  if (std::ssize(stocks) != membership.size) return runtime::PeerLost("it sent a garbled letter");

  const int leader = std::max(FurthestComplete(stocks, needed), 0);
  Reassembly agreed = {{stocks[leader].standing, leader}};
  for (int rank = 0; rank < membership.size; ++rank) {
    agreed.has.push_back(stocks[rank].Progress() == stocks[leader].Progress()
                             ? stocks[rank].has
                             : std::vector<Range>());
    if (stocks[rank].standing != agreed.handover.standing &&
        (membership.rank == leader || membership.rank == rank))
      agreed.handover.behind.push_back(rank);
  }
  return agreed;
}

absl::StatusOr<RecoveryPlan> AgreeOnLeader(
    const runtime::Membership& membership, StateVersion own,
    const std::function<absl::StatusOr<StateVersion>()>& restore) {
  DDP_ASSIGN_OR_RETURN(const std::vector<std::string> letters,
                       GatherLetters(membership, InWords(own)));
  if (membership.rank != 0) {
    DDP_ASSIGN_OR_RETURN(const std::string letter, membership.mailbox->Receive(0));
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> verdict,
                         NumbersIn(letter, kStandingNumbers + 1));
    return RecoveryPlan{StandingIn(verdict),
                        static_cast<int>(verdict[kStandingNumbers]),
                        {verdict.begin() + kStandingNumbers + 1, verdict.end()}};
  }
  std::vector<StateVersion> all;
  for (const std::string& letter : letters) {
    DDP_ASSIGN_OR_RETURN(const std::vector<int64_t> theirs, NumbersIn(letter, kStandingNumbers));
    all.push_back(StandingIn(theirs));
  }
  if (*std::max_element(all.begin(), all.end()) == StateVersion()) {
    DDP_ASSIGN_OR_RETURN(all[0], restore());
  }
  const auto best = std::max_element(all.begin(), all.end());
  const auto verdict_for = [&](int rank) {
    RecoveryPlan handover = {*best, static_cast<int>(best - all.begin())};
    const Range concerned =
        rank == handover.leader ? Range{0, membership.size} : Range{rank, rank + 1};
    for (int64_t other = concerned.first; other < concerned.end; ++other) {
      if (all[other] != *best) handover.behind.push_back(static_cast<int>(other));
    }
    return handover;
  };
  for (int peer = 1; peer < membership.size; ++peer) {
    const RecoveryPlan verdict = verdict_for(peer);
    membership.mailbox->Send(peer, absl::StrCat(InWords(*best), " ", verdict.leader, " ",
                                                absl::StrJoin(verdict.behind, " ")));
  }
  return verdict_for(0);
}

}  // namespace ddp::engine
