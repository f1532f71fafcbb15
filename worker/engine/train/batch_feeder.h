#pragma once

#include <functional>
#include <map>

#include "worker/engine/data/loader.h"
#include "worker/engine/workload/workload.h"

namespace ddp::engine {

// Gets each phase's samples to where a device reads them.
class BatchFeeder {
 public:
  // Only the first call does anything.
  absl::Status Open(Device& device, const Workload& workload);

  const Feed* FeedOf(Phase phase) const { return supplies_.at(phase).feed.get(); }
  // The feed's rows that hold `batch`. `next` gives the one to prepare meanwhile, if there is one.
  absl::StatusOr<std::span<const int64_t>> Take(Phase phase, const Batch& batch,
                                                const std::function<Batch()>& next);

  // Spent in Take since the previous call.
  double TakeSeconds() { return std::exchange(seconds_, 0); }

 private:
  struct Supply {
    std::unique_ptr<Loader> loader;
    std::unique_ptr<Feed> feed;
  };

  std::map<Phase, Supply> supplies_;
  double seconds_ = 0;
};

}  // namespace ddp::engine
