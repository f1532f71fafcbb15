#include "worker/engine/backend/cpu/kernels/loss.h"

#include "worker/engine/graph/elementary.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/loss.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"
#include "worker/engine/backend/cpu/kernels/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

float Largest(const float* x, int64_t count) {
  Vector largest = Splat(x[0]);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) largest = hn::Max(largest, Load(x + i));
  float result = hn::GetLane(hn::MaxOfLanes(Floats(), largest));
  for (; i < count; ++i) result = std::max(result, x[i]);
  return result + 0.0F;  // Processors disagree on which zero is the larger.
}

// The sum of exp(x - shift), whose terms go to `out` unless that is null.
float Exponentiate(const float* x, int64_t count, float shift, float* out) {
  return SumOver(count, [=](auto tag, int64_t i) HWY_ATTR {
    const auto term = Exponential(tag, hn::LoadU(tag, x + i) - hn::Set(tag, shift));
    if (out != nullptr) hn::StoreU(term, tag, out + i);
    return term;
  });
}

void SoftmaxRows(const Slab& slab, bool logarithm, const float* x, float* y) {
  const int64_t count = slab.length;
  for (int64_t row = 0; row < slab.outer; ++row, x += count, y += count) {
    const float largest = Largest(x, count);
    const float sum = Exponentiate(x, count, largest, y);
    const float amount = logarithm ? static_cast<float>(Log(sum)) : 1 / sum;
    ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
      hn::StoreU(logarithm ? hn::LoadU(tag, x + i) - hn::Set(tag, largest) - hn::Set(tag, amount)
                           : hn::LoadU(tag, y + i) * hn::Set(tag, amount),
                 tag, y + i);
    });
  }
}

void SoftmaxGradient(const Slab& slab, bool logarithm, const float* dy, const float* y, float* dx) {
  const int64_t count = slab.length;
  for (int64_t row = 0; row < slab.outer; ++row, dy += count, y += count, dx += count) {
    // Attention zeroes a row that is masked throughout, and it gets no gradient.
    if (std::isnan(y[0])) {
      Fill(0, count, dx);
      continue;
    }
    const float sum = SumOver(count, [=](auto tag, int64_t i) HWY_ATTR {
      return logarithm ? hn::LoadU(tag, dy + i) : hn::LoadU(tag, dy + i) * hn::LoadU(tag, y + i);
    });
    ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
      const auto given = hn::LoadU(tag, dy + i);
      const auto result = hn::LoadU(tag, y + i);
      hn::StoreU(logarithm ? given - Exponential(tag, result) * hn::Set(tag, sum)
                           : result * (given - hn::Set(tag, sum)),
                 tag, dx + i);
    });
  }
}

// How many classes come before `label` when they are sorted by score, the first of equals first.
float PlaceOf(const float* logits, int64_t classes, int64_t label) {
  const float own = logits[label];
  return SumOver(label,
                 [=](auto tag, int64_t i) HWY_ATTR {
                   return hn::IfThenElseZero(hn::LoadU(tag, logits + i) >= hn::Set(tag, own),
                                             hn::Set(tag, 1));
                 }) +
         SumOver(classes - label, [=](auto tag, int64_t i) HWY_ATTR {
           return hn::IfThenElseZero(hn::LoadU(tag, logits + label + i) > hn::Set(tag, own),
                                     hn::Set(tag, 1));
         });
}

BatchStats CrossEntropy(const Slab& slab, const CrossEntropyOptions& options, Elements logits,
                        const float* labels, const float* class_weights, float* scratch,
                        Elements gradient) {
  const int64_t classes = slab.length;
  const float spread = options.label_smoothing / static_cast<float>(classes);
  const auto weight_of = [=](auto tag, int64_t i) HWY_ATTR {
    return class_weights == nullptr ? hn::Set(tag, 1) : hn::LoadU(tag, class_weights + i);
  };
  const float all_weights = spread == 0 ? 0 : SumOver(classes, weight_of);
  BatchStats stats;
  double loss = 0;
  float* x = scratch;
  float* dx = gradient.data == nullptr ? nullptr : scratch + classes;
  for (int64_t row = 0; row < slab.outer; ++row) {
    const auto store = [&]() HWY_ATTR { CopyElements(dx, classes, gradient + row * classes); };
    if (labels[row] == options.ignore_index ||
        !(labels[row] >= 0 && labels[row] < static_cast<float>(classes))) {
      if (labels[row] != options.ignore_index) loss = NAN;
      if (dx != nullptr) Fill(0, classes, dx), store();
      continue;
    }
    CopyElements(logits + row * classes, classes, x);
    const auto label = static_cast<int64_t>(labels[row]);
    const float weight = class_weights == nullptr ? 1 : class_weights[label];
    const float peak = (1 - options.label_smoothing) * weight;
    const float largest = Largest(x, classes);
    const float sum = Exponentiate(x, classes, largest, dx);
    const auto log_sum = static_cast<float>(Log(sum));
    loss += peak * (log_sum - (x[label] - largest));
    if (spread > 0) {
      loss += spread * SumOver(classes, [&](auto tag, int64_t i) HWY_ATTR {
                return weight_of(tag, i) *
                       (hn::Set(tag, log_sum) - (hn::LoadU(tag, x + i) - hn::Set(tag, largest)));
              });
    }
    const float place = PlaceOf(x, classes, label);
    stats.weight += weight;
    stats.guesses += 1;
    stats.correct += place == 0 ? 1 : 0;
    stats.within_top_k += place < static_cast<float>(options.top_k) ? 1 : 0;
    if (dx == nullptr) continue;
    const float scale = (peak + spread * all_weights) / sum;
    ForEachFloat(classes, [&](auto tag, int64_t i) HWY_ATTR {
      hn::StoreU(
          hn::LoadU(tag, dx + i) * hn::Set(tag, scale) - hn::Set(tag, spread) * weight_of(tag, i),
          tag, dx + i);
    });
    dx[label] -= peak;
    store();
  }
  stats.loss = static_cast<float>(loss);
  return stats;
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(SoftmaxRows);
HWY_EXPORT(SoftmaxGradient);
HWY_EXPORT(CrossEntropy);

void SoftmaxRows(const Slab& slab, bool logarithm, const float* x, float* y) {
  HWY_DYNAMIC_DISPATCH(SoftmaxRows)(slab, logarithm, x, y);
}

void SoftmaxGradient(const Slab& slab, bool logarithm, const float* dy, const float* y, float* dx) {
  HWY_DYNAMIC_DISPATCH(SoftmaxGradient)(slab, logarithm, dy, y, dx);
}

BatchStats CrossEntropy(const Slab& slab, const CrossEntropyOptions& options, Elements logits,
                        const float* labels, const float* class_weights, float* scratch,
                        Elements gradient) {
  return HWY_DYNAMIC_DISPATCH(CrossEntropy)(slab, options, logits, labels, class_weights, scratch,
                                            gradient);
}

}  // namespace ddp::engine::cpu
#endif
