#include "worker/runtime/comm/all_reduce.h"

#include <algorithm>
#include <memory>

#include "worker/runtime/comm/reduce_plan.h"

namespace ddp::runtime {
namespace {

// The buffers of a ReducePlan. To the plan, a sum's arrays are one vector.
template <typename T>
class ReduceBuffers {
 public:
  explicit ReduceBuffers(const std::vector<Arrays<T>>& sums) : sums_(sums) {
    for (const std::span<T> array : sums[0]) ends_.push_back(size_ += std::ssize(array));
  }

  int64_t size() const { return size_; }
  void AllocateInbox(int64_t size) { inbox_ = std::make_unique_for_overwrite<T[]>(size); }

  size_t ArrayAt(int64_t offset) const {
    return std::upper_bound(ends_.begin(), ends_.end(), offset) - ends_.begin();
  }

  // The values from number `done` on, of the `count` at `place`, as far as they are contiguous.
  std::span<T> Run(ReducePlan::Place place, int64_t done, int64_t count) const {
    const int64_t offset = place.offset + done;
    if (place.buffer == ReducePlan::kInbox)
      return {&inbox_[offset], static_cast<size_t>(count - done)};
    const size_t array = ArrayAt(offset);
    const int64_t left = ends_[array] - offset;
    return sums_[place.buffer][array].last(left).first(std::min(left, count - done));
  }

  std::vector<PeerBuffer> Locate(const std::vector<ReducePlan::Transfer>& transfers,
                                 std::span<const int> ranks) const {
    std::vector<PeerBuffer> buffers;
    for (const auto& [peer, at, count] : transfers) {
      for (int64_t done = 0; done < count;) {
        const std::span<T> run = Run(at, done, count);
        buffers.push_back({ranks[peer], std::as_writable_bytes(run)});
        done += std::ssize(run);
      }
    }
    return buffers;
  }

  void Add(const ReducePlan::Add& add) const {
    for (int64_t done = 0; done < add.count;) {
      const std::span<T> out = Run(add.out, done, add.count);
      const std::span<T> left = Run(add.left, done, add.count);
      const std::span<T> right = Run(add.right, done, add.count);
      const int64_t count = std::min(std::ssize(left), std::ssize(right));
      for (int64_t i = 0; i < count; ++i) out[i] = left[i] + right[i];
      done += count;
    }
  }

  void Scale(Range values, std::span<const double> factors) const {
    for (int64_t done = 0; done < values.size();) {
      const auto factor = static_cast<T>(factors[ArrayAt(values.first + done)]);
      const std::span<T> run = Run({.offset = values.first}, done, values.size());
      for (T& value : run.first(factor == 1 ? 0 : run.size())) value *= factor;
      done += std::ssize(run);
    }
  }

 private:
  const std::vector<Arrays<T>>& sums_;
  std::vector<int64_t> ends_;
  int64_t size_ = 0;
  std::unique_ptr<T[]> inbox_;
};

}  // namespace

template <typename T>
absl::Status AllReduce(ProcessGroup& group, std::span<const int> ranks,
                       const std::vector<Range>& shares, const std::vector<Arrays<T>>& sums,
                       std::span<const double> factors) {
  // Within a host a window should stay in the cache; between hosts it should outweigh a round trip.
  const int64_t window =
      group.is_on_one_host() ? 1 << 15 : std::max((1 << 21) / group.size(), 1 << 12);
  const auto place = static_cast<int>(std::ranges::find(ranks, group.rank()) - ranks.begin());
  ReduceBuffers<T> buffers(sums);
  const ReducePlan plan = PlanAllReduce(ExactSubtrees(shares), place, {0, buffers.size()},
                                        {window, 1, group.HostsOf(ranks)});
  buffers.AllocateInbox(plan.inbox_size);
  for (const ReducePlan::Round& round : plan.rounds) {
    DDP_RETURN_IF_ERROR(
        group.Exchange(buffers.Locate(round.sends, ranks), buffers.Locate(round.receives, ranks)));
    for (const ReducePlan::Add& add : round.adds) buffers.Add(add);
    for (const Range values : round.finished) buffers.Scale(values, factors);
  }
  return absl::OkStatus();
}

template absl::Status AllReduce(ProcessGroup&, std::span<const int>, const std::vector<Range>&,
                                const std::vector<Arrays<float>>&, std::span<const double>);
template absl::Status AllReduce(ProcessGroup&, std::span<const int>, const std::vector<Range>&,
                                const std::vector<Arrays<double>>&, std::span<const double>);

}  // namespace ddp::runtime
