#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/engine/backend/device.h"

namespace ddp::engine {

// A rank's latest activities.
class Trace {
 public:
  static constexpr int kStepStream = -1;  // Whole steps, as the host sees them.

  void Add(const Activity& activity);

  // As events of Chrome's trace format, which Perfetto opens.
  std::string Events(int rank) const;
  static std::string File(const std::vector<std::string>& events_by_rank);

 private:
  std::deque<Activity> activities_;
};

}  // namespace ddp::engine
