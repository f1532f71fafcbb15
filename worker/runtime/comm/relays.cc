#include "worker/runtime/comm/relays.h"

#include <numeric>

namespace ddp::runtime {

Relays::Relays(const Subtrees& subtrees) : ranks_(static_cast<int>(subtrees.size())) {
  // Among more ranks, the parts are so small that their messages would cost more than their bytes.
  constexpr int kMaxRanks = 16;
  if (ranks_ > kMaxRanks) return;

  // In parts: each subtree's summands, and the finished slice, go to every other rank.
  const int64_t to_all = int64_t{kParts} * (ranks_ - 1);
  std::vector<int64_t> loads;
  for (const std::vector<Range>& sums : subtrees) loads.push_back((std::ssize(sums) + 1) * to_all);
  const int64_t ring = 2 * to_all;
  const int64_t fair = std::max(ring, DivideUp(std::reduce(loads.begin(), loads.end()), ranks_));
  for (int owner = 0; owner < ranks_; ++owner) {
    for (int via = 0; via < ranks_; ++via) {
      while (loads[owner] > fair && loads[via] < fair && Add(owner, via))
        --loads[owner], ++loads[via];
    }
  }
}

Range Relays::DirectParts(int owner, int to) const {
  const auto relayed = [&](const Relay& relay) { return relay.owner == owner && relay.to == to; };
  return {std::ranges::count_if(all_, relayed), kParts};
}

bool Relays::Add(int owner, int via) {
  // Ranks that pass on this slice must get all of it at first hand.
  if (DirectParts(owner, via).first > 0) return false;
  for (int to = 0; to < ranks_; ++to) {
    const Range direct = DirectParts(owner, to);
    const auto passes_on = [&](const Relay& relay) {
      return relay.owner == owner && relay.via == to;
    };
    if (to == owner || to == via || direct.empty() || std::ranges::any_of(all_, passes_on))
      continue;
    all_.push_back({owner, via, to, static_cast<int>(direct.first)});
    return true;
  }
  return false;
}

}  // namespace ddp::runtime
