#pragma once

#include <vector>

#include "common/base/range.h"

// How ranks finish the reduction tree, as plain data: who sends which slice of which partial sum to
// whom, and in what order the slices are added. Offsets and counts are in values of any one type.

namespace ddp::runtime {

// By rank, the subtrees whose sums it brings, from left to right. Together they cover all leaves.
using Subtrees = std::vector<std::vector<Range>>;

// For ranks that computed these runs of micro-batches.
Subtrees ExactSubtrees(const std::vector<Range>& shares);
// For ranks that have each added up all of their own. The result then depends on the shares.
Subtrees OneSubtreeEach(const std::vector<Range>& shares);

// One rank's part. Ranks are counted within the Subtrees.
struct ReducePlan {
  // The result replaces the rank's first sum. A rank without any brings an empty buffer for it.
  static constexpr int kResult = 0;
  static constexpr int kInbox = -1;

  struct Place {
    int buffer = kResult;  // The number of one of the rank's sums, or kInbox.
    int64_t offset = 0;

    bool operator==(const Place&) const = default;
  };
  struct Transfer {
    int peer = 0;
    Place at;
    int64_t count = 0;
  };
  struct Add {
    Place out;  // It is `left` or `right`.
    Place left;
    Place right;
    int64_t count = 0;
  };
  // The transfers proceed together, and the additions follow in order.
  struct Round {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    std::vector<Add> adds;
    std::vector<Range> finished;  // The values whose sum this rank has now completed.
  };

  std::vector<Round> rounds;
  int64_t inbox_size = 0;
};

struct ReduceTuning {
  int64_t window = 0;     // How many values a rank adds in a round, to stay in its cache. 0 is all.
  int64_t alignment = 1;  // Of the slices.
  // By rank, a number for its host. A host's ranks are neighbours. Empty stands for one host.
  std::vector<int> hosts;
};

// Every rank ends up with the sum of all `values`. A host's ranks add what they can among
// themselves before anything leaves it, and each result enters it once.
ReducePlan PlanAllReduce(const Subtrees& subtrees, int rank, Range values,
                         const ReduceTuning& tuning);

// Each rank ends up with the sum of its own `slices`, which are listed by rank and may overlap.
ReducePlan PlanReduceScatter(const Subtrees& subtrees, int rank,
                             const std::vector<std::vector<Range>>& slices,
                             const ReduceTuning& tuning);

}  // namespace ddp::runtime
