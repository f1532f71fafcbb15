#include "worker/runtime/comm/all_reduce.h"

#include <algorithm>
#include <cstring>

#include "worker/runtime/comm/reduction_tree.h"

namespace ddp::runtime {
namespace {

template <typename T>
PeerBuffer TransferOf(int peer, T* values, int64_t count) {
  return {peer, {reinterpret_cast<float*>(values), count * sizeof(T) / sizeof(float)}};
}

// The arrays count as one vector, which passes in windows. Each rank adds up its part of a window,
// and sends the result along with the next window's summands.
template <typename T>
class Summation {
 public:
  Summation(const Party& party, const std::vector<Range>& shares,
            const std::vector<Arrays<T>>& roots, std::span<const double> factors, int64_t chunk)
      : party_(party), roots_(roots), factors_(factors), leaves_(shares.back().end), chunk_(chunk) {
    for (const std::span<T> array : roots[0]) ends_.push_back(total_ += std::ssize(array));
    chunk_ = std::min(chunk_, DivideUp(total_, std::ssize(shares)));
    for (size_t place = 0; place < shares.size(); ++place) {
      if (party.ranks[place] == party.own_rank) own_ = place;
      const std::vector<Range> covers = RootsOf(shares[place], leaves_);
      for (size_t i = 0; i < covers.size(); ++i) subtrees_.push_back({covers[i], place, i});
    }
    inbox_ = std::make_unique_for_overwrite<T[]>(subtrees_.size() * chunk_);
  }

  absl::Status Run() {
    const int64_t width = chunk_ * std::ssize(party_.ranks);
    const int64_t windows = total_ == 0 ? 0 : DivideUp(total_, width);
    Range previous;
    for (int64_t number = 0; number <= windows; ++number) {
      const Range window = number < windows ? Piece({0, total_}, width, number) : Range();
      sends_.clear();
      receives_.clear();
      PlanSummands(window);
      PlanResults(previous);
      DDP_RETURN_IF_ERROR(party_.exchange(sends_, receives_));
      for (const Segment& segment : SegmentsOf(window, own_)) Add(segment);
      previous = window;
    }
    return absl::OkStatus();
  }

 private:
  struct Subtree {
    Range covers;
    size_t place;
    size_t index;  // Among its owner's roots.
  };

  // What one array has of a rank's part.
  struct Segment {
    size_t array;
    int64_t offset;
    int64_t count;
    int64_t within_part;
  };

  std::vector<Segment> SegmentsOf(Range window, size_t place) const {
    const Range part = EvenShare(window, std::ssize(party_.ranks), static_cast<int64_t>(place));
    std::vector<Segment> segments;
    for (int64_t at = part.first; at < part.end; at += segments.back().count) {
      const size_t array = std::upper_bound(ends_.begin(), ends_.end(), at) - ends_.begin();
      segments.push_back({array, at - (ends_[array] - std::ssize(roots_[0][array])),
                          std::min(ends_[array], part.end) - at, at - part.first});
    }
    return segments;
  }

  T* Own(size_t root, const Segment& segment) const {
    return roots_[root][segment.array].data() + segment.offset;
  }

  T* ValuesOf(const Subtree& subtree, const Segment& segment) const {
    if (subtree.place == own_) return Own(subtree.index, segment);
    return &inbox_[(&subtree - subtrees_.data()) * chunk_ + segment.within_part];
  }

  void PlanSummands(Range window) {
    for (const Subtree& subtree : subtrees_) {
      const bool is_own = subtree.place == own_;
      for (size_t place = 0; place < party_.ranks.size(); ++place) {
        if (is_own ? place == own_ : place != own_) continue;
        const int peer = party_.ranks[is_own ? place : subtree.place];
        for (const Segment& segment : SegmentsOf(window, place))
          (is_own ? sends_ : receives_)
              .push_back(TransferOf(peer, ValuesOf(subtree, segment), segment.count));
      }
    }
  }

  void PlanResults(Range window) {
    for (size_t place = 0; place < party_.ranks.size(); ++place) {
      if (place == own_) continue;
      for (const Segment& segment : SegmentsOf(window, own_))
        sends_.push_back(TransferOf(party_.ranks[place], Own(0, segment), segment.count));
      for (const Segment& segment : SegmentsOf(window, place))
        receives_.push_back(TransferOf(party_.ranks[place], Own(0, segment), segment.count));
    }
  }

  void Add(const Segment& segment) const {
    const int64_t count = segment.count;
    TreeFold<T*> fold(leaves_);
    for (const Subtree& subtree : subtrees_) {
      fold.Push({subtree.covers, ValuesOf(subtree, segment)}, [count](T* left, const T* right) {
        for (int64_t i = 0; i < count; ++i) left[i] += right[i];
        return left;
      });
    }
    const auto factor = static_cast<T>(factors_[segment.array]);
    const T* sum = fold.roots()[0].sum;
    T* result = Own(0, segment);
    for (int64_t i = 0; i < count; ++i) result[i] = sum[i] * factor;
  }

  const Party& party_;
  const std::vector<Arrays<T>>& roots_;
  const std::span<const double> factors_;
  const int64_t leaves_;
  int64_t chunk_;
  int64_t total_ = 0;
  size_t own_ = 0;
  std::vector<int64_t> ends_;
  std::vector<Subtree> subtrees_;
  std::unique_ptr<T[]> inbox_;
  std::vector<PeerBuffer> sends_;
  std::vector<PeerBuffer> receives_;
};

// Bytes as floats, behind their count. Most fit the head, which spares them a second exchange.
class FramedMessage {
 public:
  explicit FramedMessage(const std::string& bytes = "") : floats_(FloatsFor(bytes.size())) {
    const uint64_t count = bytes.size();
    std::memcpy(floats_.data(), &count, sizeof count);
    bytes.copy(reinterpret_cast<char*>(&floats_[kCountFloats]), count);
  }

  std::span<float> Part(bool head) {
    floats_.resize(FloatsFor(count()));
    return head ? std::span(floats_).first(kHeadFloats) : std::span(floats_).subspan(kHeadFloats);
  }
  std::string bytes() const {
    return {reinterpret_cast<const char*>(&floats_[kCountFloats]), count()};
  }

 private:
  static constexpr size_t kCountFloats = sizeof(uint64_t) / sizeof(float);
  static constexpr size_t kHeadFloats = 128;

  static size_t FloatsFor(size_t bytes) {
    return std::max(kCountFloats + (bytes + sizeof(float) - 1) / sizeof(float), kHeadFloats);
  }
  uint64_t count() const {
    uint64_t count = 0;
    std::memcpy(&count, floats_.data(), sizeof count);
    return count;
  }

  std::vector<float> floats_;
};

// The first `senders` ranks each send their parcel to all others.
absl::StatusOr<std::vector<FramedMessage>> Deliver(const Party& party, size_t senders,
                                                   const std::string& own) {
  std::vector<FramedMessage> artifacts;
  artifacts.reserve(senders);
  for (size_t from = 0; from < senders; ++from)
    party.ranks[from] == party.own_rank ? artifacts.emplace_back(own) : artifacts.emplace_back();
  for (const bool head : {true, false}) {
    std::vector<PeerBuffer> sends;
    std::vector<PeerBuffer> receives;
    for (size_t from = 0; from < senders; ++from) {
      const std::span<float> part = artifacts[from].Part(head);
      if (part.empty()) continue;
      if (party.ranks[from] != party.own_rank) {
        receives.push_back({party.ranks[from], part});
        continue;
      }
      for (const int to : party.ranks) {
        if (to != party.own_rank) sends.push_back({to, part});
      }
    }
    DDP_RETURN_IF_ERROR(party.exchange(sends, receives));
  }
  return artifacts;
}

}  // namespace

template <typename T>
absl::Status AllReduce(const Party& party, const std::vector<Range>& shares,
                       const std::vector<Arrays<T>>& roots, std::span<const double> factors,
                       int64_t chunk) {
  return Summation<T>(party, shares, roots, factors, chunk).Run();
}

template absl::Status AllReduce(const Party&, const std::vector<Range>&,
                                const std::vector<Arrays<float>>&, std::span<const double>,
                                int64_t);
template absl::Status AllReduce(const Party&, const std::vector<Range>&,
                                const std::vector<Arrays<double>>&, std::span<const double>,
                                int64_t);

absl::StatusOr<std::vector<std::string>> AllGatherBytes(const Party& party,
                                                        const std::string& own) {
  DDP_ASSIGN_OR_RETURN(const std::vector<FramedMessage> artifacts,
                       Deliver(party, party.ranks.size(), own));
  std::vector<std::string> all(artifacts.size());
  std::transform(artifacts.begin(), artifacts.end(), all.begin(),
                 std::mem_fn(&FramedMessage::bytes));
  return all;
}

absl::Status BroadcastBytes(const Party& party, std::string& bytes) {
  DDP_ASSIGN_OR_RETURN(const std::vector<FramedMessage> artifacts, Deliver(party, 1, bytes));
  if (party.ranks[0] != party.own_rank) bytes = artifacts[0].bytes();
  return absl::OkStatus();
}

}  // namespace ddp::runtime
