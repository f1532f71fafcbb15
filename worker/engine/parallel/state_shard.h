#pragma once

#include <span>
#include <vector>

#include "common/base/range.h"

namespace ddp::engine {

// In order, with neighbours joined and empty ones left out.
std::vector<Range> Merged(std::vector<Range> ranges);
// These two take merged ranges.
std::vector<Range> Common(const std::vector<Range>& a, const std::vector<Range>& b);
std::vector<Range> Without(const std::vector<Range>& a, const std::vector<Range>& b);

// Some of a TrainingState's values.
class StateShard {
 public:
  StateShard() = default;
  // From the first value on.
  explicit StateShard(std::vector<float> values)
      : ranges_{{0, std::ssize(values)}}, values_(std::move(values)) {}
  // Zeros, in merged ranges.
  explicit StateShard(std::vector<Range> ranges);

  bool empty() const { return values_.empty(); }
  const std::vector<Range>& ranges() const { return ranges_; }
  // `range` lies within one of its own.
  std::span<float> At(Range range);
  std::vector<float> Release() && { return std::move(values_); }

 private:
  std::vector<Range> ranges_;
  std::vector<float> values_;
};

}  // namespace ddp::engine
