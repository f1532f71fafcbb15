#pragma once

#include <deque>
#include <string>
#include <vector>

#include "worker/engine/backend/device.h"

namespace ddp::engine {

// A rank's latest activities.
class Trace {
 public:
  void Add(const Activity& activity);
  // A whole step that has just ended, as the host saw it.
  void AddStep(double seconds);

  // As events of Chrome's trace format, which Perfetto opens.
  std::string Events(int rank) const;
  static std::string File(const std::vector<std::string>& events_by_rank);

 private:
  std::deque<Activity> activities_;
  double step_end_ = 0;
};

}  // namespace ddp::engine
