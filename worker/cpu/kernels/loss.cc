#include "worker/cpu/kernels/loss.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/cpu/kernels/loss.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
// Highway comes first.
#include <hwy/contrib/math/math-inl.h>

#include "worker/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

Totals CrossEntropy(const float* logits, int64_t classes, const int32_t* labels,
                    std::span<const int64_t> samples, float* gradient) {
  const auto live = hn::FirstN(Floats(), samples.size());
  float gathered[kLanes] = {};
  for (size_t lane = 0; lane < samples.size(); ++lane) {
    gathered[lane] = static_cast<float>(labels[samples[lane]]);
  }
  const Vector label = Load(gathered);
  const auto logit = [&](int64_t k) HWY_ATTR { return Load(logits + k * kLanes); };
  const auto number = [](int64_t k) HWY_ATTR { return Splat(static_cast<float>(k)); };

  Vector largest = logit(0);
  Vector guess = Zeros();
  Vector chosen = Zeros();
  Vector poison = Zeros();  // Highway's Exp would turn a NaN into 0.
  for (int64_t k = 0; k < classes; ++k) {
    guess = hn::IfThenElse(hn::Gt(logit(k), largest), number(k), guess);
    largest = hn::Max(largest, logit(k));
    chosen = hn::IfThenElse(hn::Eq(label, number(k)), logit(k), chosen);
    poison = hn::MulAdd(logit(k), Zeros(), poison);
  }
  Vector sum = Zeros();
  for (int64_t k = 0; k < classes; ++k) {
    const Vector weight = hn::Exp(Floats(), hn::Sub(logit(k), largest));
    if (gradient != nullptr) Store(weight, gradient + k * kLanes);
    sum = hn::Add(sum, weight);
  }
  for (int64_t k = 0; gradient != nullptr && k < classes; ++k) {
    const Vector probability = hn::Div(Load(gradient + k * kLanes), sum);
    const Vector truth = hn::IfThenElseZero(hn::Eq(label, number(k)), Splat(1));
    Store(hn::IfThenElseZero(live, hn::Sub(probability, truth)), gradient + k * kLanes);
  }
  const Vector loss = hn::Add(hn::Sub(hn::Log(Floats(), sum), hn::Sub(chosen, largest)), poison);
  const auto correct = hn::CountTrue(Floats(), hn::And(live, hn::Eq(guess, label)));
  return {SumOfLanes(hn::IfThenElseZero(live, loss)), static_cast<float>(correct)};
}

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::cpu {

HWY_EXPORT(CrossEntropy);

Totals CrossEntropy(const float* logits, int64_t classes, const int32_t* labels,
                    std::span<const int64_t> samples, float* gradient) {
  return HWY_DYNAMIC_DISPATCH(CrossEntropy)(logits, classes, labels, samples, gradient);
}

}  // namespace ddp::cpu
#endif
