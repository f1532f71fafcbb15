#include "worker/engine/train/sync_point.h"

#include <algorithm>
#include <map>

namespace ddp::engine {
namespace {

constexpr double kWeightOfNews = 0.5;
// Rearranging has a price, and timings are noisy.
constexpr double kWorthwhile = 0.93;
// A rank without work cannot show that it has recovered, so it is slowly forgiven.
constexpr double kForgiveness = 0.97;

}  // namespace

std::optional<v1::Dispute> FindDispute(const std::vector<Answer>& answers) {
  std::map<std::array<char, 32>, size_t> votes;
  for (const Answer& answer : answers) ++votes[answer.digest];
  if (votes.size() == 1) return std::nullopt;
  v1::Dispute dispute;
  for (const auto& [digest, count] : votes) {
    for (size_t rank = 0; 2 * count > answers.size() && rank < answers.size(); ++rank) {
      if (answers[rank].digest != digest) dispute.add_culprits(static_cast<int>(rank));
    }
  }
  return dispute;
}

Balance::Balance(BatchSplit full_batch, int ranks, int stages)
    : split_(full_batch), stages_(stages), frozen_(stages > 1), costs_(ranks, 1), measured_(ranks) {
  for (int rank = 0; rank < ranks; ++rank) times_.add_ranks();
}

bool Balance::Observe(const std::vector<Answer>& answers) {
  for (size_t rank = 0; rank < answers.size(); ++rank) {
    const auto& [compute, load, wait, sent_bytes] = answers[rank].times;
    v1::RankTimes& total = *times_.mutable_ranks(static_cast<int>(rank));
    total.set_compute_seconds(total.compute_seconds() + compute);
    total.set_load_seconds(total.load_seconds() + load);
    total.set_wait_seconds(total.wait_seconds() + wait);
    total.set_sent_bytes(total.sent_bytes() + sent_bytes);
    total.set_planned_bytes(answers[rank].planned_bytes);
    total.set_optimizer_bytes(answers[rank].optimizer_bytes);
    total.set_peak_resident_bytes(answers[rank].peak_resident_bytes);
    double& cost = measured_[rank];
    if (answers[rank].samples == 0) {
      cost *= kForgiveness;
    } else {
      const double latest = (compute + load) / static_cast<double>(answers[rank].samples);
      cost = cost == 0 ? latest : cost + kWeightOfNews * (latest - cost);
    }
  }
  // A rank that has had no work yet is taken for as slow as the slowest.
  std::vector<double> proposal = measured_;
  std::replace(proposal.begin(), proposal.end(), 0.0,
               *std::max_element(measured_.begin(), measured_.end()));
  const bool changes =
      !frozen_ && proposal[0] > 0 && StepTime(proposal) < kWorthwhile * StepTime(costs_);
  if (changes) earlier_costs_ = std::exchange(costs_, proposal);
  const std::vector<Range> shares =
      split_.ShareOut({costs_.begin(), costs_.begin() + std::ssize(costs_) / stages_});
  for (size_t rank = 0; rank < shares.size() * stages_; ++rank)
    times_.mutable_ranks(static_cast<int>(rank))
        ->set_micro_batches(shares[rank % shares.size()].size());
  return changes;
}

void Balance::Freeze() {
  costs_ = earlier_costs_;
  frozen_ = true;
}

double Balance::StepTime(const std::vector<double>& costs) const {
  const std::vector<Range> shares = split_.ShareOut(costs);
  const double slowest = *std::max_element(measured_.begin(), measured_.end());
  double longest = 0;
  for (size_t rank = 0; rank < shares.size(); ++rank) {
    const auto samples = static_cast<double>(split_.SamplesOf(shares[rank]).size());
    longest = std::max(longest, samples * (measured_[rank] > 0 ? measured_[rank] : slowest));
  }
  return longest;
}

}  // namespace ddp::engine
