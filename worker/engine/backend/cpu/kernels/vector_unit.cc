#include "worker/engine/backend/cpu/kernels/vector_unit.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include <strings.h>

#include "worker/engine/graph/function.h"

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

#if defined(__x86_64__)
// The manuals fix its order and rounding, and an emulator may not follow them.
__attribute__((target("avx512f"))) bool MultipliesPairsInOrder() {
  for (uint32_t i = 0; i < 768; i += 3) {
    // Sizes from 1/2 to 2, so that neither product swamps the rest.
    const auto draw = [](uint32_t index) { return (MixBits(index) & 0x80ff80ff) | 0x3f003f00; };
    const auto half = [&](uint32_t index, int shift) {
      return std::bit_cast<float>(draw(index) << shift & 0xffff0000);
    };
    const float start = std::bit_cast<float>(draw(i + 2)) / 3;
    __m512 sum = _mm512_set1_ps(start);
    asm("vdpbf16ps %2, %1, %0"
        : "+v"(sum)
        : "v"(_mm512_set1_epi32(static_cast<int>(draw(i)))),
          "v"(_mm512_set1_epi32(static_cast<int>(draw(i + 1)))));
    if (sum[0] !=
        std::fma(half(i, 16), half(i + 1, 16), std::fma(half(i, 0), half(i + 1, 0), start)))
      return false;
  }
  return true;
}
#endif

}  // namespace

bool HasBfloat16Products() {
#if defined(__x86_64__)
  static const bool has = __builtin_cpu_supports("avx512bf16") && MultipliesPairsInOrder();
  return has;
#else
  return false;
#endif
}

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
