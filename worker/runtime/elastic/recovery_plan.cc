#include "worker/runtime/elastic/recovery_plan.h"

#include <algorithm>
#include <map>
#include <set>

#include "worker/runtime/elastic/consistency.h"

namespace ddp::runtime {
namespace {

// Shards do not change within a step.
auto StepOf(const v1::StateVersion& version) {
  return std::pair(version.rollbacks(), version.step());
}

void AppendShards(const v1::StateOffer& offer, std::vector<Range>& ranges) {
  for (const auto& shard : offer.shards()) ranges.push_back({shard.first(), shard.end()});
}

std::optional<v1::StateVersion> NewestComplete(std::span<const v1::StateOffer> offers,
                                               const std::vector<Range>& sharded) {
  std::map<std::pair<int64_t, int64_t>, std::vector<Range>> by_step;
  for (const v1::StateOffer& offer : offers) {
    if (offer.has_version()) AppendShards(offer, by_step[StepOf(offer.version())]);
  }
  std::erase_if(by_step,
                [&](const auto& entry) { return !Without(sharded, Merged(entry.second)).empty(); });
  std::optional<v1::StateVersion> newest;
  for (const v1::StateOffer& offer : offers) {
    if (offer.has_version() && by_step.contains(StepOf(offer.version())) &&
        (!newest || OrderOf(offer.version()) > OrderOf(*newest)))
      newest = offer.version();
  }
  return newest;
}

}  // namespace

RecoveryPlan PlanRecovery(std::span<const v1::StateOffer> offers, const std::vector<Range>& sharded,
                          CommitRule rule) {
  RecoveryPlan plan = {.version = NewestComplete(offers, sharded),
                       .shards = ShardMap(offers.size())};
  const auto is_newest = [&](const v1::StateOffer& offer) {
    return plan.version && offer.has_version() &&
           OrderOf(offer.version()) == OrderOf(*plan.version);
  };
  std::set<decltype(OrderOf({}))> committed;
  for (const v1::StateOffer& offer : offers) {
    if (is_newest(offer) && offer.has_last_commit()) committed.insert(OrderOf(offer.last_commit()));
  }
  std::vector<int> others;
  for (int rank = 0; rank < std::ssize(offers); ++rank) {
    const v1::StateOffer& offer = offers[rank];
    if (plan.version && offer.has_version() && StepOf(offer.version()) == StepOf(*plan.version))
      AppendShards(offer, plan.shards[rank]);
    if (is_newest(offer) ||
        (offer.holds_result() && committed.contains(OrderOf(offer.version())))) {
      plan.holders.push_back(rank);
    } else {
      (offer.has_version() && rule == CommitRule::kBarrier ? plan.stranded : others)
          .push_back(rank);
    }
  }
  for (const int rank : others) {
    const bool differs =
        FirstDifference(offers[plan.source()].description(), offers[rank].description())
            .has_value();
    (differs ? plan.refused : plan.receivers).push_back(rank);
  }
  return plan;
}

}  // namespace ddp::runtime
