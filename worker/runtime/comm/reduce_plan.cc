#include "worker/runtime/comm/reduce_plan.h"

#include <map>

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

  void BeginRound(bool keeps_inbox = false) {
    plan_.rounds.emplace_back();
    if (!keeps_inbox) inbox_used_ = 0;
  }

  // Each rank gets all summands of its slices, and adds them.
  void Scatter(const Slices& slices) {
    for (int peer = 0; peer < ranks(); ++peer) {
      for (const Range slice : slices[peer]) {
        if (slice.empty()) continue;
        if (peer != rank_) {
          SendOwn(peer, slice);
          continue;
        }
        Slice sum = Begin(slice);
        TakeFrom({0, ranks()}, sum);
        round().finished.push_back(slice);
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

  // Across hosts, each slice has an agent on each host, and passes these four steps in turn.
  void ToAgents(const Slices& slices, Range host) {
    host_sums_.clear();
    for (int owner = 0; owner < ranks(); ++owner) {
      const Range slice = slices[owner][0];
      if (slice.empty()) continue;
      if (const int agent = AgentOf(owner, host); agent != rank_) {
        SendOwn(agent, slice);
      } else {
        TakeFrom(host, host_sums_.emplace(owner, Begin(slice)).first->second);
      }
    }
  }

  void ToOwners(const std::vector<Range>& hosts) {
    for (const auto& [owner, near] : host_sums_) {
      if (owner != rank_) {
        for (const Fold::Root& root : near.fold.roots())
          round().sends.push_back({owner, root.sum, near.values.size()});
        continue;
      }
      Slice sum = {near.values, Fold(leaves_), near.result_is_free};
      for (const Range host : hosts) {
        if (host.contains(rank_)) {
          for (const Fold::Root& root : near.fold.roots()) Push(root, sum);
        } else {
          for (const Range subtree : JoinedSubtrees(host))
            Receive(AgentOf(owner, host), subtree, sum);
        }
      }
      round().finished.push_back(sum.values);
    }
  }

  void FromOwners(const Slices& slices, const std::vector<Range>& hosts) {
    for (const Range host : hosts) {
      for (int owner = 0; owner < ranks(); ++owner)
        Pass(owner, AgentOf(owner, host), slices[owner][0]);
    }
  }

  void FromAgents(const Slices& slices, Range host) {
    for (int owner = 0; owner < ranks(); ++owner) {
      for (auto peer = static_cast<int>(host.first); peer < host.end; ++peer)
        Pass(AgentOf(owner, host), peer, slices[owner][0]);
    }
  }

  ReducePlan Finish() && { return std::move(plan_); }

 private:
  using Fold = TreeFold<Place>;

  // One of its summands lies where the result belongs, and every sum that includes it stays there.
  struct Slice {
    Range values;
    Fold fold;
    bool result_is_free = false;
  };

  static int AgentOf(int owner, Range host) {
    return host.contains(owner) ? owner : static_cast<int>(host.first + owner % host.size());
  }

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

  void Pass(int from, int to, Range values) {
    if (from == to) return;
    if (from == rank_) List(round().sends, to, values);
    if (to == rank_) List(round().receives, from, values);
  }

  void SendOwn(int peer, Range slice) {
    for (int sum = 0; sum < std::ssize(subtrees_[rank_]); ++sum)
      round().sends.push_back({peer, {sum, slice.first}, slice.size()});
  }

  Slice Begin(Range values) const { return {values, Fold(leaves_), subtrees_[rank_].empty()}; }

  void Push(const Fold::Root& root, Slice& slice) {
    const Place result = {ReducePlan::kResult, slice.values.first};
    slice.fold.Push(root, [&](Place left, Place right) {
      const Place out = right == result ? result : left;
      round().adds.push_back({out, left, right, slice.values.size()});
      return out;
    });
  }

  void Receive(int peer, Range subtree, Slice& slice) {
    const Place place = std::exchange(slice.result_is_free, false)
                            ? Place{ReducePlan::kResult, slice.values.first}
                            : TakeInbox(slice.values.size());
    round().receives.push_back({peer, place, slice.values.size()});
    Push({subtree, place}, slice);
  }

  void TakeFrom(Range peers, Slice& slice) {
    for (auto peer = static_cast<int>(peers.first); peer < peers.end; ++peer) {
      for (int sum = 0; sum < std::ssize(subtrees_[peer]); ++sum) {
        const Range subtree = subtrees_[peer][sum];
        peer == rank_ ? Push({subtree, {sum, slice.values.first}}, slice)
                      : Receive(peer, subtree, slice);
      }
    }
  }

  std::vector<Range> JoinedSubtrees(Range peers) const {
    std::vector<Range> all;
    for (int64_t peer = peers.first; peer < peers.end; ++peer)
      all.insert(all.end(), subtrees_[peer].begin(), subtrees_[peer].end());
    return all.empty() ? all : RootsOf({all.front().first, all.back().end}, leaves_);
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
  std::map<int, Slice> host_sums_;  // By owner, for the slices whose agent this rank is.
  ReducePlan plan_;
};

// The ranks of each host. Empty if the plan gains nothing from knowing them.
std::vector<Range> SharedHosts(const std::vector<int>& hosts) {
  std::vector<Range> runs;
  for (int64_t rank = 0; rank < std::ssize(hosts); ++rank) {
    if (rank == 0 || hosts[rank] != hosts[rank - 1]) runs.push_back({rank, rank});
    ++runs.back().end;
  }
  return runs.size() == 1 || runs.size() == hosts.size() ? std::vector<Range>() : runs;
}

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

ReducePlan PlanAllReduce(const Subtrees& subtrees, int rank, Range values,
                         const ReduceTuning& tuning) {
  // Two ranks with one sum each can both add everything: the same traffic, and one wait fewer.
  if (subtrees.size() == 2 && subtrees[0].size() == 1 && subtrees[1].size() == 1 &&
      values.size() <= tuning.window)
    return PlanReduceScatter(subtrees, rank, {{values}, {values}}, tuning);

  ReducePlanner planner(subtrees, rank, tuning.alignment);
  const int64_t width = tuning.window > 0 ? tuning.window * std::ssize(subtrees) : values.size();
  const int64_t windows = values.empty() ? 0 : DivideUp(values.size(), width);
  const auto slices = [&](int64_t index) {
    return planner.EvenSlices(Piece(values, width, index));
  };
  if (const std::vector<Range> hosts = SharedHosts(tuning.hosts); !hosts.empty()) {
    // Each round moves one window within the hosts, and another between them.
    const Range own = *std::ranges::find_if(hosts, [&](Range host) { return host.contains(rank); });
    for (int64_t window = 0; window <= windows; ++window) {
      planner.BeginRound();
      if (window > 0) planner.FromOwners(slices(window - 1), hosts);
      if (window < windows) planner.ToAgents(slices(window), own);
      planner.BeginRound(/*keeps_inbox=*/true);
      if (window > 0) planner.FromAgents(slices(window - 1), own);
      if (window < windows) planner.ToOwners(hosts);
    }
    return std::move(planner).Finish();
  }

  // A window's results travel together with the next one's summands, and are relayed a round later.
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
                             const ReduceTuning& tuning) {
  ReducePlanner planner(subtrees, rank, tuning.alignment);
  planner.BeginRound();
  planner.Scatter(slices);
  return std::move(planner).Finish();
}

}  // namespace ddp::runtime
