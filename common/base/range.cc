#include "common/base/range.h"

namespace ddp {

std::vector<Range> Merged(std::vector<Range> ranges) {
  std::sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.first < b.first; });
  std::vector<Range> merged;
  for (const Range range : ranges) {
    if (range.empty()) continue;
    if (merged.empty() || merged.back().end < range.first) merged.push_back(range);
    merged.back().end = std::max(merged.back().end, range.end);
  }
  return merged;
}

std::vector<Range> Without(const std::vector<Range>& a, const std::vector<Range>& b) {
  std::vector<Range> rest;
  for (Range range : a) {
    for (const Range hole : b) {
      if (hole.end <= range.first || hole.first >= range.end) continue;
      if (hole.first > range.first) rest.push_back({range.first, hole.first});
      range.first = std::min(hole.end, range.end);
    }
    if (!range.empty()) rest.push_back(range);
  }
  return rest;
}

std::vector<Range> Common(const std::vector<Range>& a, const std::vector<Range>& b) {
  return Without(a, Without(a, b));
}

}  // namespace ddp
