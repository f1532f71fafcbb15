#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <strings.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/vector_unit.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

int64_t Lanes() { return kLanes; }
int64_t Target() { return HWY_TARGET; }

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

namespace {

HWY_EXPORT(Lanes);
HWY_EXPORT(Target);

std::string NameOf(int64_t target) {
  if (target == HWY_AVX3) return "AVX-512";
  return target == HWY_SCALAR || target == HWY_EMU128 ? "scalar" : hwy::TargetName(target);
}

}  // namespace

int64_t Lanes() { return HWY_DYNAMIC_DISPATCH(Lanes)(); }

std::string InstructionSet() { return NameOf(HWY_DYNAMIC_DISPATCH(Target)()); }

bool UseInstructionSet(const std::string& name) {
  hwy::DisableTargets(0);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (strcasecmp(NameOf(target).c_str(), name.c_str()) != 0) continue;
    hwy::DisableTargets(target - 1);  // Better targets have lower bits.
    return true;
  }
  return false;
}

void FlushDenormals() {
#if defined(__x86_64__)
  constexpr unsigned kFlushToZero = 0x8000;
  constexpr unsigned kDenormalsAreZero = 0x0040;
  _mm_setcsr(_mm_getcsr() | kFlushToZero | kDenormalsAreZero);
#elif defined(__aarch64__)
  constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t control = 0;
  asm volatile("mrs %0, fpcr" : "=r"(control));
  asm volatile("msr fpcr, %0" : : "r"(control | kFlushToZero));
#endif
}

}  // namespace ddp::engine::cpu
#endif
