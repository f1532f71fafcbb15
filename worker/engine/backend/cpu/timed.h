#pragma once

#include "common/base/stopwatch.h"
#include "worker/engine/backend/device.h"

namespace ddp::engine::cpu {

// Does `work`, and adds it to the profile if there is one.
template <typename Name, typename Work>
void Timed(Profile* profile, const Name& name, double flops, const Work& work) {
  if (profile == nullptr) return work();
  const Stopwatch watch;
  work();
  const double seconds = watch.Seconds();
  KernelCost& cost = (*profile)[name];
  cost = {cost.calls + 1, cost.seconds + seconds, cost.flops + flops};
}

}  // namespace ddp::engine::cpu
