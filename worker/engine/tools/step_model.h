#pragma once

#include <functional>
#include <vector>

#include "worker/engine/backend/command_list.h"

namespace ddp::engine {

struct StepCosts {
  std::function<double(const Command::Work&)> seconds;  // Of any command but an exchange.
  double latency = 0;                                   // Of an exchange.
  double seconds_a_byte = 0;
  bool both_ways_at_once = false;
};

struct StepTime {
  double step = 0;
  double longest_work = 0;  // Of one stream.
  double all_work = 0;
};

// Plays all ranks' command lists against each other. An exchange begins once its peers have reached
// theirs.
StepTime PlayStep(const std::vector<CommandList>& lists, const StepCosts& costs);

}  // namespace ddp::engine
