#include "worker/runtime/elastic/load_balancer.h"

#include <algorithm>

namespace ddp::runtime {
namespace {

constexpr double kWeightOfNews = 0.5;
// Rearranging has a price, and timings are noisy.
constexpr double kWorthwhile = 0.93;
// A rank without work cannot show that it has recovered, so it is slowly forgiven.
constexpr double kForgiveness = 0.97;

void Accumulate(const v1::RankTimes& latest, v1::RankTimes& total) {
  total.set_compute_seconds(total.compute_seconds() + latest.compute_seconds());
  total.set_load_seconds(total.load_seconds() + latest.load_seconds());
  total.set_wait_seconds(total.wait_seconds() + latest.wait_seconds());
  total.set_sent_bytes(total.sent_bytes() + latest.sent_bytes());
  total.set_planned_bytes(latest.planned_bytes());
  total.set_optimizer_bytes(latest.optimizer_bytes());
  total.set_peak_resident_bytes(latest.peak_resident_bytes());
}

}  // namespace

LoadBalancer::LoadBalancer(const Options& options)
    : options_(options),
      frozen_(options.stages > 1),
      costs_(options.ranks, 1),
      paces_(options.ranks) {
  for (int rank = 0; rank < options.ranks; ++rank) times_.add_ranks();
  NoteShares();
}

bool LoadBalancer::Observe(std::span<const v1::RankReport> reports) {
  const bool is_typical = std::ranges::none_of(reports, &v1::RankReport::warming_up);
  for (int rank = 0; rank < options_.ranks; ++rank) {
    const v1::RankTimes& times = reports[rank].times();
    Accumulate(times, *times_.mutable_ranks(rank));
    if (!is_typical) continue;
    paces_[rank].seconds += times.compute_seconds() + times.load_seconds();
    paces_[rank].samples += reports[rank].samples();
  }
  return !frozen_ && std::ranges::max(paces_, {}, &Pace::seconds).seconds > options_.seconds &&
         Decide();
}

bool LoadBalancer::Decide() {
  std::vector<double> proposal;
  for (Pace& pace : paces_) {
    const double before = pace.smoothed;
    double smoothed = before * kForgiveness;
    if (pace.samples > 0) {
      const double latest = pace.seconds / static_cast<double>(pace.samples);
      smoothed = before == 0 ? latest : before + kWeightOfNews * (latest - before);
    }
    pace = {.smoothed = proposal.emplace_back(smoothed)};
  }
  // A rank that has had no work yet is taken for as slow as the slowest.
  std::ranges::replace(proposal, 0.0, std::ranges::max(proposal));
  if (proposal[0] == 0 || StepTime(proposal, proposal) >= kWorthwhile * StepTime(costs_, proposal))
    return false;
  earlier_costs_ = std::exchange(costs_, proposal);
  NoteShares();
  return true;
}

void LoadBalancer::Freeze() {
  costs_ = earlier_costs_;
  frozen_ = true;
  NoteShares();
}

// With the batch shared out by `costs`, among ranks that really have these `paces`.
double LoadBalancer::StepTime(const std::vector<double>& costs,
                              const std::vector<double>& paces) const {
  const std::vector<Range> shares = options_.full_batch.ShareOut(costs);
  double longest = 0;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    const auto samples = static_cast<double>(options_.full_batch.SamplesOf(shares[rank]).size());
    longest = std::max(longest, samples * paces[rank]);
  }
  return longest;
}

void LoadBalancer::NoteShares() {
  const int replicas = options_.ranks / options_.stages;
  const std::vector<Range> shares =
      options_.full_batch.ShareOut({costs_.begin(), costs_.begin() + replicas});
  for (int rank = 0; rank < replicas * options_.stages; ++rank)
    times_.mutable_ranks(rank)->set_micro_batches(shares[rank % replicas].size());
}

}  // namespace ddp::runtime
