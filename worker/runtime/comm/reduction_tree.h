#pragma once

#include <utility>
#include <vector>

#include "common/base/range.h"

// The fixed order of a step's sum. The leaves are the micro-batches. A subtree covers
// [i * 2^k, (i + 1) * 2^k), cut off at the last leaf, and is the sum of its two halves.

namespace ddp::runtime {

bool AreSiblings(Range left, Range right, int64_t leaves);

// The largest subtrees that tile `run`, left to right: what the owner of `run` must send.
std::vector<Range> RootsOf(Range run, int64_t leaves);

// Takes neighbouring subtrees from left to right, and joins siblings as soon as both are there.
// `Sum` says where a subtree's sum is.
template <typename Sum>
class TreeFold {
 public:
  struct Root {
    Range covers;
    Sum sum;
  };

  explicit TreeFold(int64_t leaves) : leaves_(leaves) {}

  // `add(left, right)` returns the Sum of two siblings.
  template <typename Add>
  void Push(Root root, const Add& add) {
    while (!roots_.empty() && AreSiblings(roots_.back().covers, root.covers, leaves_)) {
      root = {{roots_.back().covers.first, root.covers.end}, add(roots_.back().sum, root.sum)};
      roots_.pop_back();
    }
    roots_.push_back(std::move(root));
  }

  const std::vector<Root>& roots() const { return roots_; }

 private:
  int64_t leaves_;
  std::vector<Root> roots_;
};

}  // namespace ddp::runtime
