#include "worker/engine/parallel/state_shard.h"

namespace ddp::engine {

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

StateShard::StateShard(std::vector<Range> ranges) : ranges_(std::move(ranges)) {
  int64_t size = 0;
  for (const Range range : ranges_) size += range.size();
  values_.resize(size);
}

std::span<float> StateShard::At(Range range) {
  int64_t offset = 0;
  auto own = ranges_.begin();
  for (; own->end < range.end; ++own) offset += own->size();
  return std::span(values_).subspan(offset + range.first - own->first, range.size());
}

}  // namespace ddp::engine
