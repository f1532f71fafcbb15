#include "worker/runtime/elastic/consistency.h"

#include <map>

namespace ddp::runtime {
namespace {

// The first of `ours` that `theirs` lacks, or has with another text.
std::optional<TextDifference> FirstUnmatched(const NamedTexts& ours, const NamedTexts& theirs) {
  std::map<absl::string_view, absl::string_view> by_name;
  for (const v1::NamedText& each : theirs) by_name[each.name()] = each.text();
  for (const v1::NamedText& each : ours) {
    const auto found = by_name.find(each.name());
    if (found == by_name.end()) return TextDifference{each.name(), each.text(), "absent"};
    if (found->second != each.text())
      return TextDifference{each.name(), each.text(), std::string(found->second)};
  }
  return std::nullopt;
}

}  // namespace

std::optional<TextDifference> FirstDifference(const NamedTexts& ours, const NamedTexts& theirs) {
  if (std::optional<TextDifference> found = FirstUnmatched(ours, theirs)) return found;
  std::optional<TextDifference> found = FirstUnmatched(theirs, ours);  // NOLINT(*-call-argument)
  if (found) std::swap(found->ours, found->theirs);
  return found;
}

absl::Status CheckSameDescription(int rank, const NamedTexts& ours, int other,
                                  const NamedTexts& theirs) {
  const std::optional<TextDifference> found = FirstDifference(ours, theirs);
  if (!found) return absl::OkStatus();
  return BadInput("the ranks differ in ", found->name, ": ", found->ours, " on rank ", rank,
                  ", but ", found->theirs, " on rank ", other,
                  ". Every rank must build the same model and data set; seed whatever splits or "
                  "generates the data.");
}

std::optional<Divergence> FindDivergence(std::span<const int> ranks,
                                         std::span<const v1::RankReport> reports) {
  std::optional<Divergence> divergence;
  for (size_t i = 1; i < reports.size() && !divergence; ++i) {
    if (const auto difference = FirstDifference(reports[0].digests(), reports[i].digests()))
      divergence = {difference->name, ranks[i]};
  }
  if (!divergence) return std::nullopt;

  std::map<std::string, std::vector<int>> camps;
  for (size_t i = 0; i < reports.size(); ++i) {
    std::string all;
    for (const v1::NamedText& digest : reports[i].digests()) all += digest.text();
    camps[all].push_back(ranks[i]);
  }
  for (const auto& [digests, camp] : camps) {
    if (2 * camp.size() > ranks.size())
      std::ranges::set_difference(ranks, camp, std::back_inserter(divergence->outvoted));
  }
  return divergence;
}

absl::Status CheckSameActivity(std::span<const int> ranks,
                               std::span<const v1::RankReport> reports) {
  for (size_t i = 1; i < reports.size(); ++i) {
    if (reports[i].activity() == reports[0].activity()) continue;
    return BadInput("rank ", ranks[0], " has reached ", reports[0].activity(), ", but rank ",
                    ranks[i], " ", reports[i].activity(),
                    ". Every rank must make the same calls to the job, in the same order.");
  }
  return absl::OkStatus();
}

}  // namespace ddp::runtime
