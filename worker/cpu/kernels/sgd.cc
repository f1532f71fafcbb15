#include "worker/cpu/kernels/sgd.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/cpu/kernels/sgd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

// No fused multiply-add here: replicas on different instruction sets must stay equal.
void Sgd(const SgdUpdate& update, float* memory) {
  float* weights = memory + update.weights;
  float* velocities = memory + update.velocity;
  const float* sums = memory + update.sums;
  const SgdOptions options = update.options;
  const float samples = update.samples;
  ForEachFloat(update.count, [=](auto tag, int64_t i) HWY_ATTR {
    const auto weight = hn::LoadU(tag, weights + i);
    auto step = hn::Div(hn::LoadU(tag, sums + i), hn::Set(tag, samples));
    step = hn::Add(step, hn::Mul(hn::Set(tag, options.weight_decay), weight));
    if (options.momentum != 0) {
      const auto momentum = hn::Set(tag, options.momentum);
      const auto velocity = hn::Add(hn::Mul(momentum, hn::LoadU(tag, velocities + i)), step);
      hn::StoreU(velocity, tag, velocities + i);
      step = options.nesterov ? hn::Add(step, hn::Mul(momentum, velocity)) : velocity;
    }
    hn::StoreU(hn::Sub(weight, hn::Mul(hn::Set(tag, options.learning_rate), step)), tag,
               weights + i);
  });
}

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::cpu {

HWY_EXPORT(Sgd);

void Sgd(const SgdUpdate& update, float* memory) { HWY_DYNAMIC_DISPATCH(Sgd)(update, memory); }

}  // namespace ddp::cpu
#endif
