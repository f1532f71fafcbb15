#include "client/ui/comparison.h"

#include <map>
#include <set>

#include <absl/strings/str_format.h>

namespace ddp {
namespace {

using Trial = v1::Comparison::Trial;

constexpr double kBeyondNoise = 1.05;

struct AtBatch {
  const Trial* alone = nullptr;
  const Trial* shared = nullptr;  // The fastest on several workers.
  std::set<std::string> digests;
};

std::string Verdict(int64_t batch, const AtBatch& found) {
  const Trial& best = *found.shared;
  const std::string who = absl::StrCat(best.strategy(), " on ", best.workers(), " workers");
  const std::string where = absl::StrCat("At global batch ", batch, ", ");
  if (found.alone == nullptr) return absl::StrCat(where, who, " is fastest.");
  if (best.speed_up() > kBeyondNoise)
    return absl::StrFormat("%s%s is fastest: %.2f times one worker.", where, who, best.speed_up());
  return absl::StrFormat(
      "%s%s: the best of the rest, %s, reaches %.2f times its speed.", where,
      best.speed_up() < 1 ? "one worker is fastest" : "one worker is about as fast as any", who,
      best.speed_up());
}

std::string Percent(double share) { return absl::StrFormat("%.0f%%", 100 * share); }

}  // namespace

void DrawConclusions(v1::Comparison& comparison) {
  std::map<int64_t, AtBatch> batches;
  for (const Trial& trial : comparison.trials()) {
    if (!trial.error().empty()) continue;
    AtBatch& found = batches[trial.global_batch()];
    found.digests.insert(trial.weights_digest());
    const Trial*& best = trial.workers() == 1 ? found.alone : found.shared;
    if (best == nullptr || trial.samples_per_second() > best->samples_per_second()) best = &trial;
  }
  for (Trial& trial : *comparison.mutable_trials()) {
    if (!trial.error().empty()) continue;
    if (const Trial* alone = batches.at(trial.global_batch()).alone)
      trial.set_speed_up(trial.samples_per_second() / alone->samples_per_second());
  }
  int compared = 0;
  int64_t pays_from = 0;
  bool exact = true;
  for (const auto& [batch, found] : batches) {
    exact &= found.digests.size() == 1;
    if (found.shared == nullptr) continue;
    comparison.add_findings(Verdict(batch, found));
    if (found.alone == nullptr) continue;
    ++compared;
    pays_from = found.shared->speed_up() <= kBeyondNoise ? 0 : pays_from > 0 ? pays_from : batch;
  }
  if (compared > 1 && pays_from > 0) {
    comparison.add_findings(
        absl::StrCat("Of the batches tried, more workers pay from ", pays_from, " on."));
  } else if (compared > 0 && pays_from == 0) {
    comparison.add_findings(
        "More workers do not pay at the largest batch tried. Try larger ones with --batch.");
  }
  if (!batches.empty()) {
    comparison.add_findings(
        exact ? "At each global batch, every trial ended with the same weights, bit for bit."
              : "The weights differ between trials: the job has reduction: fast, or the workers "
                "have unlike fingerprints.");
  }
  for (const Trial& trial : comparison.trials()) {
    if (!trial.error().empty())
      comparison.add_findings(
          absl::StrCat(trial.strategy(), " on ", Count(trial.workers(), "worker"),
                       " failed at global batch ", trial.global_batch(), ": ", trial.error()));
  }
}

std::vector<Row> RowsOf(const v1::Comparison& comparison) {
  std::vector<Row> rows = {{"BATCH", "STRATEGY", "WORKERS", "SAMPLES/S", "SPEED-UP", "COMPUTE",
                            "COMMUNICATION", "INPUT", "MEMORY", "PROCESS", "DIGEST"}};
  for (const Trial& trial : comparison.trials()) {
    Row& row = rows.emplace_back(Row{absl::StrCat(trial.global_batch()), trial.strategy(),
                                     absl::StrCat(trial.workers()), "failed"});
    if (trial.error().empty()) {
      row.back() = WithCommas(std::llround(trial.samples_per_second()));
      row.insert(row.end(),
                 {trial.has_speed_up() ? absl::StrFormat("%.2f", trial.speed_up()) : "",
                  Percent(trial.compute_share()), Percent(trial.communication_share()),
                  Percent(trial.input_share()), FormatBytes(trial.planned_bytes()),
                  FormatBytes(trial.peak_resident_bytes()), trial.weights_digest().substr(0, 8)});
    }
    row.resize(rows[0].size());
  }
  return rows;
}

}  // namespace ddp
