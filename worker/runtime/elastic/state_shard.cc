#include "worker/runtime/elastic/state_shard.h"

namespace ddp::runtime {
namespace {

constexpr int64_t kStagingBytes = 1 << 22;

}  // namespace

StateShard::StateShard(std::vector<Range> ranges) {
  int64_t size = 0;
  for (const Range range : ranges) size += range.size();
  *this = StateShard(std::vector<std::byte>(size));
  ranges_ = std::move(ranges);
}

std::span<std::byte> StateShard::At(Range range) const {
  int64_t offset = 0;
  auto own = ranges_.begin();
  for (; own->end < range.end; ++own) offset += own->size();
  return bytes_.subspan(offset + range.first - own->first, range.size());
}

// All ranks go through the transfers in one order, so none waits for one that waits for it.
absl::Status Redistribute(ProcessGroup& group, const ShardMap& has, const ShardMap& needs,
                          const ShardReader& read,
                          const std::function<std::span<std::byte>(Range)>& destination) {
  std::vector<std::byte> staging;
  const auto move = [&](int from, int to, Range range) {
    if (group.rank() == to) {
      const PeerBuffer receive = {from, destination(range)};
      return from == to ? read(range, receive.data) : group.Exchange({}, {&receive, 1});
    }
    for (int64_t index = 0; group.rank() == from && index * kStagingBytes < range.size(); ++index) {
      const Range part = Piece(range, kStagingBytes, index);
      staging.resize(part.size());
      DDP_RETURN_IF_ERROR(read(part, staging));
      const PeerBuffer send = {to, staging};
      DDP_RETURN_IF_ERROR(group.Exchange({&send, 1}, {}));
    }
    return absl::OkStatus();
  };
  for (int to = 0; to < group.size(); ++to) {
    std::vector<Range> missing = needs[to];
    for (int turn = 0; turn < group.size() && !missing.empty(); ++turn) {
      const int from = (to + turn) % group.size();
      const std::vector<Range> found = Common(missing, has[from]);
      for (const Range range : found) DDP_RETURN_IF_ERROR(move(from, to, range));
      missing = Without(missing, found);
    }
  }
  return absl::OkStatus();
}

}  // namespace ddp::runtime
