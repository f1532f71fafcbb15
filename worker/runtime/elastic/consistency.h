#pragma once

#include <optional>

#include "worker/runtime/elastic/messages.h"

// Finds where ranks that must be equal are not.

namespace ddp::runtime {

struct TextDifference {
  std::string name;
  std::string ours;  // "absent" for a name that only the other side has.
  std::string theirs;
};

std::optional<TextDifference> FirstDifference(const NamedTexts& ours, const NamedTexts& theirs);

absl::Status CheckSameDescription(int rank, const NamedTexts& ours, int other,
                                  const NamedTexts& theirs);

struct Divergence {
  std::string name;  // Of a digest in which
  int other = 0;     // this rank differs from the first.
  // The ranks that differ from a majority. Empty if there is no majority.
  std::vector<int> outvoted;
};

// `reports` are those of `ranks`, in both.
std::optional<Divergence> FindDivergence(std::span<const int> ranks,
                                         std::span<const v1::RankReport> reports);
absl::Status CheckSameActivity(std::span<const int> ranks, std::span<const v1::RankReport> reports);

}  // namespace ddp::runtime
