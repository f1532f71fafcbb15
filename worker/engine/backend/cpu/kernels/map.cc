#include "worker/engine/backend/cpu/kernels/map.h"

#include "worker/engine/graph/elementary.h"
#include "worker/engine/graph/tensor.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/map.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

constexpr int64_t kBlock = 256;

// A block's steps would otherwise leave the memory idle while they compute.
HWY_INLINE void AskAhead(Elements block, int64_t count) {
  for (int64_t i = 0; i < count; i += block.narrow ? 32 : 16)
    __builtin_prefetch((block + 2 * kBlock + i).data);
}

// Elements [first, first + count) of a view, in `room` unless they already lie in a row.
const float* Fetch(const Strided& view, Elements base, int64_t first, int64_t count, bool may_stay,
                   float* room) {
  const int64_t last = view.rank() - 1;
  int64_t index[kMaxAxes];
  int64_t at = view.offset;
  for (int64_t axis = last; axis >= 0; --axis) {
    index[axis] = axis == 0 ? first : first % view.shape[axis];
    at += index[axis] * view.strides[axis];
    if (axis > 0) first /= view.shape[axis];
  }
  const int64_t stride = view.strides[last];
  if (stride == 1 && index[last] + count <= view.shape[last]) {
    AskAhead(base + at, count);
    if (may_stay && !base.narrow) return base + at;
  }
  const auto one = [&](int64_t i)
                       HWY_ATTR { return hn::GetLane(Read(hn::CappedTag<float, 1>(), base, i)); };
  for (float* to = room; count > 0;) {
    const int64_t run = std::min(count, view.shape[last] - index[last]);
    if (stride == 1) {
      CopyElements(base + at, run, to);
    } else if (stride == 0) {
      Fill(one(at), run, to);
    } else {
      for (int64_t i = 0; i < run; ++i) to[i] = one(at + i * stride);
    }
    to += run, count -= run;
    at -= std::exchange(index[last], 0) * stride;
    for (int64_t axis = last - 1; axis >= 0; --axis) {
      at += view.strides[axis];
      if (++index[axis] < view.shape[axis]) break;
      at -= std::exchange(index[axis], 0) * view.strides[axis];
    }
  }
  return room;
}

template <typename... Rest>
HWY_INLINE Vector Polynomial(Vector x, float lowest, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return Splat(lowest);
  } else {
    return Fma(Polynomial(x, higher...), x, Splat(lowest));
  }
}

// Near 0 the closed forms lose their leading digits, and the series take over.
HWY_INLINE Vector Tanh(Vector x) {
  const Vector size = hn::Abs(x);
  const Vector far = Splat(1) - Splat(2) / (Exponential(Floats(), size + size) + Splat(1));
  const Vector near =
      size * Polynomial(x * x, 1.0F, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835);
  return hn::CopySignToAbs(hn::IfThenElse(size < Splat(0.3F), near, far), x);
}

// A rational fit, good to 4e-7. Beyond its range, the nearest float is 1.
HWY_INLINE Vector Erf(Vector x) {
  const Vector square = x * x;
  const Vector ratio = x *
                       Polynomial(square, 1.128379148F, 1.896671272e-1F, 5.266812514e-2F,
                                  3.738359517e-3F, 2.850625773e-4F, 2.066472073e-6F) /
                       Polynomial(square, 1.0F, 5.014208967e-1F, 1.138190853e-1F, 1.491430418e-2F,
                                  1.157379554e-3F, 3.827002800e-5F);
  return hn::IfThenElse(hn::Abs(x) > Splat(3.9F), hn::CopySignToAbs(Splat(1), x), ratio);
}

// RandomKey::Uniform, for a vector of indices at a time.
void Draw(RandomKey key, int64_t first, int64_t count, float* out) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::RebindToSigned<Floats> ints;
  const auto mix = [&](auto x) HWY_ATTR {
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, kMixFirst));
    x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(words, kMixSecond));
    return hn::Xor(x, hn::ShiftRight<16>(x));
  };
  auto index = hn::Iota(words, static_cast<uint32_t>(first));
  for (int64_t i = 0; i < count; i += kLanes, index = index + hn::Set(words, kLanes)) {
    const auto bits = mix(mix(hn::Xor(index, hn::Set(words, key.low))) + hn::Set(words, key.high));
    Store(hn::ConvertTo(Floats(), hn::BitCast(ints, hn::ShiftRight<8>(bits))) * Splat(0x1p-24F),
          out + i);
  }
}

// `count` is a whole number of vectors.
void Compute(Fn fn, const float* as, const float* bs, const float* cs, int64_t count, float* out) {
  const Vector zero = Zeros();
  const Vector one = Splat(1);
#define DDP_CASE(NAME, RESULT)                                                            \
  case Fn::NAME:                                                                          \
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i += kLanes) {                 \
      [[maybe_unused]] const Vector a = Load(as + i), b = Load(bs + i), c = Load(cs + i); \
      Store(RESULT, out + i);                                                             \
    }                                                                                     \
    return
  switch (fn) {
    DDP_CASE(kRelu, Relu(a));
    DDP_CASE(kAbs, hn::Abs(a));
    DDP_CASE(kSqrt, hn::Sqrt(a));
    DDP_CASE(kExp, Exponential(Floats(), a));
    DDP_CASE(kTanh, Tanh(a));
    DDP_CASE(kErf, Erf(a));
    DDP_CASE(kSigmoid, one / (one + Exponential(Floats(), hn::Neg(a))));
    DDP_CASE(kAdd, a + b);
    DDP_CASE(kSub, a - b);
    DDP_CASE(kMul, hn::Mul(a, b));
    DDP_CASE(kDiv, a / b);
    DDP_CASE(kMax, hn::IfThenElse(hn::Or(a < b, hn::IsNaN(b)), b, a));
    DDP_CASE(kMin, hn::IfThenElse(hn::Or(a > b, hn::IsNaN(b)), b, a));
    DDP_CASE(kLess, hn::IfThenElseZero(a < b, one));
    DDP_CASE(kLessOrEqual, hn::IfThenElseZero(a <= b, one));
    DDP_CASE(kEqual, hn::IfThenElseZero(a == b, one));
    DDP_CASE(kNotEqual, hn::IfThenZeroElse(a == b, one));
    DDP_CASE(kGate, hn::IfThenZeroElse(b <= zero, a));
    DDP_CASE(kSurrogate, a);
    DDP_CASE(kWhere, hn::IfThenElse(a == zero, c, b));
    DDP_CASE(kClamp, hn::IfThenElse(hn::Or(a > c, b > c), c, hn::IfThenElse(a < b, b, a)));
    default:  // Rare enough to go one by one.
      for (int64_t i = 0; i < count; ++i)
        out[i] = static_cast<float>(EvaluatePortably(fn, as[i], bs[i], cs[i]));
  }
#undef DDP_CASE
}

void RunMap(const MapPlan& plan, Range elements, RandomKey key, const Elements* buffers) {
  HWY_ALIGN float registers[kMaxRegisters][kBlock];
  const float* values[kMaxExprSteps];
  const Elements* outputs[kMaxExprSteps];  // Where a step that is a result goes.
  const std::vector<FusedExpr::Step>& steps = plan.expr.steps;
  const std::vector<int>& results = plan.expr.results;
  const int64_t longest = std::min(kBlock, RoundUp(elements.size(), kLanes));
  const Elements* result_buffers = buffers + plan.views.size();
  for (size_t i = 0; i < steps.size(); ++i) {
    outputs[i] = nullptr;
    values[i] = registers[plan.registers[i]];
    if (steps[i].fn < Fn::kRandom) Fill(steps[i].constant, longest, registers[plan.registers[i]]);
  }
  for (size_t i = 0; i < results.size(); ++i) outputs[results[i]] = &result_buffers[i];

  for (int64_t first = 0; first < elements.size(); first += kBlock) {
    const int64_t count = std::min(kBlock, elements.size() - first);
    const int64_t padded = RoundUp(count, kLanes);
    const bool whole = count == padded;  // Otherwise vectors would reach past the buffers' ends.
    for (size_t i = 0; i < steps.size(); ++i) {
      const FusedExpr::Step& step = steps[i];
      if (step.fn == Fn::kConstant) continue;
      float* out = registers[plan.registers[i]];
      if (outputs[i] != nullptr) {
        AskAhead(*outputs[i] + first, count);
        if (whole && !outputs[i]->narrow) out = *outputs[i] + first;
      }
      values[i] = out;
      if (step.fn == Fn::kInput) {
        values[i] = Fetch(plan.views[step.tag], buffers[step.tag], elements.first + first, count,
                          whole, out);
      } else if (step.fn == Fn::kRandom) {
        Draw(key.With(step.tag), elements.first + first, padded, out);
      } else {
        Compute(step.fn, values[step.operands[0]], values[step.operands[1]],
                values[step.operands[2]], padded, out);
      }
    }
    for (size_t i = 0; i < results.size(); ++i) {
      if (const Elements to = result_buffers[i] + first; values[results[i]] != to.data)
        CopyElements(values[results[i]], count, to);
    }
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(RunMap);

void RunMap(const MapPlan& plan, Range elements, RandomKey key, const Elements* buffers) {
  HWY_DYNAMIC_DISPATCH(RunMap)(plan, elements, key, buffers);
}

MapPlan::MapPlan(FusedExpr steps, const std::vector<Strided>& inputs)
    : expr(std::move(steps)), registers(expr.Registers()) {
  for (const Strided& input : inputs) views.push_back(Coalesced({input})[0]);
}

}  // namespace ddp::engine::cpu
#endif
