#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/base/stopwatch.h"

namespace ddp {

// The median of five batches' mean seconds for a sum, after one batch to warm up.
template <typename Sum>
double SecondsForSum(int64_t bytes, const Sum& sum) {
  const int64_t count = std::clamp<int64_t>(100'000'000 / bytes, 1, 2000);
  std::vector<double> means;
  for (int batch = 0; batch < 6; ++batch) {
    const Stopwatch watch;
    for (int64_t i = 0; i < count; ++i) sum();
    means.push_back(watch.Seconds() / static_cast<double>(count));
  }
  std::sort(means.begin() + 1, means.end());
  return means[3];
}

}  // namespace ddp
