#include "worker/runtime/comm/reduce_plan.h"

#include "worker/runtime/comm/reduction_tree.h"
#include "worker/runtime/comm/relays.h"

namespace ddp::runtime {
namespace {

using Slices = std::vector<std::vector<Range>>;
using Place = ReducePlan::Place;

class ReducePlanner {
 public:
  ReducePlanner(const Subtrees& subtrees, int rank, int64_t alignment)
      : subtrees_(subtrees), rank_(rank), alignment_(alignment) {
    for (const std::vector<Range>& theirs : subtrees) {
      if (!theirs.empty()) leaves_ = theirs.back().end;
    }
  }

  Slices EvenSlices(Range window) const {
    Slices slices(ranks());
    for (int rank = 0; rank < ranks(); ++rank) {
      const Range blocks = EvenShare({0, DivideUp(window.size(), alignment_)}, ranks(), rank);
      slices[rank] = {{std::min(window.first + blocks.first * alignment_, window.end),
                       std::min(window.first + blocks.end * alignment_, window.end)}};
    }
    return slices;
  }

  void BeginRound() {
    plan_.rounds.emplace_back();
    inbox_used_ = 0;
  }

  // Each rank gets all summands of its slices, and adds them.
  void Scatter(const Slices& slices) {
    for (int peer = 0; peer < ranks(); ++peer) {
      for (const Range slice : slices[peer]) {
        if (slice.empty()) continue;
        if (peer == rank_) SumUp(slice);
        for (int sum = 0; peer != rank_ && sum < std::ssize(subtrees_[rank_]); ++sum)
          round().sends.push_back({peer, {sum, slice.first}, slice.size()});
      }
    }
  }

  // Each rank sends the slice that it finished to all others, but for the parts that `relays` take.
  void Gather(const Slices& slices, const Relays& relays) {
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer == rank_) continue;
      List(round().sends, peer, Parts(slices[rank_][0], relays.DirectParts(rank_, peer)));
      List(round().receives, peer, Parts(slices[peer][0], relays.DirectParts(peer, rank_)));
    }
  }

  // The round after Gather.
  void Forward(const Slices& slices, const Relays& relays) {
    for (const auto& [owner, via, to, part] : relays.all()) {
      const Range values = Parts(slices[owner][0], {part, part + 1});
      if (via == rank_) List(round().sends, to, values);
      if (to == rank_) List(round().receives, via, values);
    }
  }

  ReducePlan Finish() && { return std::move(plan_); }

 private:
  int ranks() const { return static_cast<int>(subtrees_.size()); }
  ReducePlan::Round& round() { return plan_.rounds.back(); }

  static void List(std::vector<ReducePlan::Transfer>& transfers, int peer, Range values) {
    if (!values.empty()) transfers.push_back({peer, {.offset = values.first}, values.size()});
  }

  Range Parts(Range slice, Range parts) const {
    const int64_t size = RoundUp(DivideUp(slice.size(), Relays::kParts), alignment_);
    return {std::min(slice.first + parts.first * size, slice.end),
            std::min(slice.first + parts.end * size, slice.end)};
  }

  // One of the summands lies where the result belongs, and every sum that includes it stays there.
  void SumUp(Range slice) {
    const Place result = {ReducePlan::kResult, slice.first};
    const auto add = [&](Place left, Place right) {
      const Place out = right == result ? result : left;
      round().adds.push_back({out, left, right, slice.size()});
      return out;
    };
    bool result_is_free = subtrees_[rank_].empty();
    TreeFold<Place> fold(leaves_);
    for (int peer = 0; peer < ranks(); ++peer) {
      for (int sum = 0; sum < std::ssize(subtrees_[peer]); ++sum) {
        Place place = {sum, slice.first};
        if (peer != rank_) {
          place = std::exchange(result_is_free, false) ? result : TakeInbox(slice.size());
          round().receives.push_back({peer, place, slice.size()});
        }
        fold.Push({subtrees_[peer][sum], place}, add);
      }
    }
    round().finished.push_back(slice);
  }

  Place TakeInbox(int64_t count) {
    const int64_t offset = std::exchange(inbox_used_, inbox_used_ + RoundUp(count, alignment_));
    plan_.inbox_size = std::max(plan_.inbox_size, inbox_used_);
    return {ReducePlan::kInbox, offset};
  }

  const Subtrees& subtrees_;
  const int rank_;
  const int64_t alignment_;
  int64_t leaves_ = 0;
  int64_t inbox_used_ = 0;
  ReducePlan plan_;
};

}  // namespace

Subtrees ExactSubtrees(const std::vector<Range>& shares) {
  Subtrees subtrees;
  for (const Range share : shares) subtrees.push_back(RootsOf(share, shares.back().end));
  return subtrees;
}

// The leaves are the ranks that have a share, since the tree cannot join across a gap.
Subtrees OneSubtreeEach(const std::vector<Range>& shares) {
  Subtrees subtrees(shares.size());
  int64_t leaves = 0;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    if (!shares[rank].empty()) subtrees[rank] = {{leaves, leaves + 1}}, ++leaves;
  }
  return subtrees;
}

ReducePlan PlanAllReduce(const Subtrees& subtrees, int rank, Range values, ReduceTuning tuning) {
  // Two ranks with one sum each can both add everything: the same traffic, and one wait fewer.
  if (subtrees.size() == 2 && subtrees[0].size() == 1 && subtrees[1].size() == 1 &&
      values.size() <= tuning.window)
    return PlanReduceScatter(subtrees, rank, {{values}, {values}}, tuning);

  // A window's results travel together with the next one's summands, and are relayed a round later.
  ReducePlanner planner(subtrees, rank, tuning.alignment);
  const int64_t width = tuning.window > 0 ? tuning.window * std::ssize(subtrees) : values.size();
  const int64_t windows = values.empty() ? 0 : DivideUp(values.size(), width);
  const auto slices = [&](int64_t index) {
    return planner.EvenSlices(Piece(values, width, index));
  };
  const Relays relays(subtrees);
  for (int64_t round = 0; round < windows + (relays.all().empty() ? 1 : 2); ++round) {
    planner.BeginRound();
    if (round >= 2) planner.Forward(slices(round - 2), relays);
    if (round >= 1 && round <= windows) planner.Gather(slices(round - 1), relays);
    if (round < windows) planner.Scatter(slices(round));
  }
  return std::move(planner).Finish();
}

ReducePlan PlanReduceScatter(const Subtrees& subtrees, int rank, const Slices& slices,
                             ReduceTuning tuning) {
  ReducePlanner planner(subtrees, rank, tuning.alignment);
  planner.BeginRound();
  planner.Scatter(slices);
  return std::move(planner).Finish();
}

}  // namespace ddp::runtime
