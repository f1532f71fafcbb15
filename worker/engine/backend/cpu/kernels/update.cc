#include "worker/engine/backend/cpu/kernels/update.h"

#include <numeric>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/update.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// What decays to the edge of underflow would stay for one more step on x86, which rounds before it
// flushes, than on Arm, which flushes first.
template <typename V>
HWY_INLINE V Settled(V x) {
  return hn::IfThenZeroElse(hn::Abs(x) < hn::Set(hn::DFromV<V>(), 0x1p-125F), x);
}

float SumOfSquares(const float* sums, const UpdateChunk& chunk, float divisor) {
  constexpr int64_t kSums = kWidestLanes;
  if (chunk.is_statistic != 0) return 0;
  sums += chunk.offset;
  float partial[kSums] = {};
  for (int64_t first = 0; first < chunk.count; first += kSums) {
    ForEachFloat(std::min(kSums, chunk.count - first), [&](auto tag, int64_t i) HWY_ATTR {
      const auto gradient = hn::LoadU(tag, sums + first + i) / hn::Set(tag, divisor);
      hn::StoreU(hn::LoadU(tag, partial + i) + gradient * gradient, tag, partial + i);
    });
  }
  return std::accumulate(std::begin(partial), std::end(partial), 0.0F);
}

void UpdateWeights(const Update& update, const UpdateChunk& chunk, const StepValues& values,
                   float divisor, float clip, void* memory) {
  float* weights = update.weights.In(memory) + chunk.offset;
  float* firsts = update.first_moment.In(memory) + chunk.offset;
  float* seconds = update.second_moment.In(memory) + chunk.offset;
  const float* sums = update.sums.In(memory) + chunk.offset;
  const UpdateRule rule = update.rule;
  if (chunk.is_statistic != 0) {
    for (int32_t i = 0; i < chunk.count; ++i) weights[i] += sums[i] / rule.samples;
    return;
  }
  const float rate = chunk.learning_rate * values.rate_factor;
  const bool decoupled = rule.optimizer == Optimizer::kAdamW;
  const auto apply = [&, shrink = decoupled ? 1 - rate * chunk.weight_decay : 1,
                      decay = decoupled ? 0 : chunk.weight_decay](const auto& change) HWY_ATTR {
    ForEachFloat(chunk.count, [=](auto tag, int64_t i) HWY_ATTR {
      const auto weight = hn::LoadU(tag, weights + i);
      const auto gradient = hn::LoadU(tag, sums + i) / hn::Set(tag, divisor) * hn::Set(tag, clip) +
                            hn::Set(tag, decay) * weight;
      hn::StoreU(Settled(weight * hn::Set(tag, shrink) - change(tag, i, gradient)), tag,
                 weights + i);
    });
  };
  if (rule.optimizer == Optimizer::kSgd) {
    return apply([=](auto tag, int64_t i, auto gradient) HWY_ATTR {
      if (rule.momentum == 0) return hn::Set(tag, rate) * gradient;
      const auto momentum = hn::Set(tag, rule.momentum);
      const auto velocity = momentum * hn::LoadU(tag, firsts + i) + gradient;
      hn::StoreU(Settled(velocity), tag, firsts + i);
      return hn::Set(tag, rate) * (rule.nesterov != 0 ? gradient + momentum * velocity : velocity);
    });
  }
  apply([=, size = rate / values.first_correction, boost = 1 / values.second_correction](
            auto tag, int64_t i, auto gradient) HWY_ATTR {
    const auto first = hn::Set(tag, rule.momentum) * hn::LoadU(tag, firsts + i) +
                       hn::Set(tag, rule.one_minus_momentum) * gradient;
    const auto second = hn::Set(tag, rule.beta) * hn::LoadU(tag, seconds + i) +
                        hn::Set(tag, rule.one_minus_beta) * gradient * gradient;
    hn::StoreU(Settled(first), tag, firsts + i);
    hn::StoreU(Settled(second), tag, seconds + i);
    return hn::Set(tag, size) * first /
           (hn::Sqrt(second) * hn::Set(tag, boost) + hn::Set(tag, rule.epsilon));
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(SumOfSquares);
HWY_EXPORT(UpdateWeights);

float SumOfSquares(const float* sums, const UpdateChunk& chunk, float divisor) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquares)(sums, chunk, divisor);
}

void UpdateWeights(const Update& update, const UpdateChunk& chunk, const StepValues& values,
                   float divisor, float clip, void* memory) {
  HWY_DYNAMIC_DISPATCH(UpdateWeights)(update, chunk, values, divisor, clip, memory);
}

}  // namespace ddp::engine::cpu
#endif
