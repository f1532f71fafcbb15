#include "worker/cpu/kernels/elementwise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/cpu/kernels/elementwise.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::cpu::HWY_NAMESPACE {

void Add(const float* a, const float* b, int64_t count, float* out) {
  ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(tag, a + i), hn::LoadU(tag, b + i)), tag, out + i);
  });
}

void ReluGradient(const float* dy, const float* y, int64_t count, float* dx) {
  ForEachFloat(count, [=](auto tag, int64_t i) HWY_ATTR {
    const auto blocked = hn::Le(hn::LoadU(tag, y + i), hn::Zero(tag));
    hn::StoreU(hn::IfThenZeroElse(blocked, hn::LoadU(tag, dy + i)), tag, dx + i);
  });
}

}  // namespace ddp::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::cpu {

HWY_EXPORT(Add);
HWY_EXPORT(ReluGradient);

void Add(const float* a, const float* b, int64_t count, float* out) {
  HWY_DYNAMIC_DISPATCH(Add)(a, b, count, out);
}

void Relu(const float* x, int64_t count, float* y) { ReluGradient(x, x, count, y); }

void ReluGradient(const float* dy, const float* y, int64_t count, float* dx) {
  HWY_DYNAMIC_DISPATCH(ReluGradient)(dy, y, count, dx);
}

}  // namespace ddp::cpu
#endif
