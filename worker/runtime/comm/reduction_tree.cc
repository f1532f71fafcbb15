#include "worker/runtime/comm/reduction_tree.h"

#include <bit>

namespace ddp::runtime {

bool AreSiblings(Range left, Range right, int64_t leaves) {
  const int64_t half = left.size();
  return std::has_single_bit(static_cast<uint64_t>(half)) && left.first % (2 * half) == 0 &&
         right == Range{left.end, std::min(left.end + half, leaves)};
}

std::vector<Range> RootsOf(Range run, int64_t leaves) {
  std::vector<Range> roots;
  for (int64_t first = run.first; first < run.end; first = roots.back().end) {
    int64_t size = 1;
    while (first + size < leaves && first % (2 * size) == 0 &&
           std::min(first + 2 * size, leaves) <= run.end) {
      size *= 2;
    }
    roots.push_back({first, std::min(first + size, leaves)});
  }
  return roots;
}

}  // namespace ddp::runtime
