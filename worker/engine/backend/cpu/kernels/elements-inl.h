// Reading and writing Elements. Highway includes this once for each instruction set, hence the
// toggle.
#if defined(DDP_ELEMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_ELEMENTS_INL_H
#undef DDP_ELEMENTS_INL_H
#else
#define DDP_ELEMENTS_INL_H
#endif

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

template <typename Tag>
using WordsOf = hn::RebindToUnsigned<Tag>;

// One bfloat16 in the lower half of each word.
template <typename Tag>
HWY_INLINE hn::Vec<WordsOf<Tag>> LoadHalves(Tag /*tag*/, const Bfloat16* from) {
  return hn::PromoteTo(WordsOf<Tag>(), hn::LoadU(hn::Rebind<Bfloat16, Tag>(), from));
}

// The same for the nearest bfloat16, or the even one of two.
template <typename Tag>
HWY_INLINE hn::Vec<WordsOf<Tag>> RoundToHalves(Tag /*tag*/, hn::Vec<Tag> x) {
  constexpr WordsOf<Tag> kWords;
  const auto bits = hn::BitCast(kWords, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kWords, 1));
  return hn::IfThenElse(hn::RebindMask(kWords, hn::IsNaN(x)), hn::Set(kWords, 0x7fc0),
                        hn::ShiftRight<16>(bits + odd + hn::Set(kWords, 0x7fff)));
}

template <typename Tag>
HWY_INLINE void StoreRounded(hn::Vec<Tag> x, Tag tag, Bfloat16* to) {
  constexpr hn::Rebind<Bfloat16, Tag> kHalves;
  const auto halves = hn::BitCast(hn::RebindToSigned<Tag>(), RoundToHalves(tag, x));
  hn::StoreU(hn::DemoteTo(kHalves, halves), kHalves, to);
}

template <typename Tag>
HWY_INLINE hn::Vec<Tag> Read(Tag tag, Elements from, int64_t i) {
  return from.narrow ? hn::BitCast(tag, hn::ShiftLeft<16>(LoadHalves(tag, from.halves() + i)))
                     : hn::LoadU(tag, static_cast<const float*>(from.data) + i);
}

template <typename Tag>
HWY_INLINE void Write(hn::Vec<Tag> x, Tag tag, Elements to, int64_t i) {
  to.narrow ? StoreRounded(x, tag, to.halves() + i)
            : hn::StoreU(x, tag, static_cast<float*>(to.data) + i);
}

HWY_INLINE void CopyElements(Elements from, int64_t count, Elements to) {
  if (!from.narrow && !to.narrow) return Copy(from, count, to);
  ForEachFloat(count,
               [=](auto tag, int64_t i) DDP_INLINED { Write(Read(tag, from, i), tag, to, i); });
}

// Stores a finished part of a micro-batch's sums, which belongs at `own`.
template <typename Tag>
HWY_INLINE void StoreSum(hn::Vec<Tag> sum, Tag tag, float* own, Siblings siblings) {
  float* to = own;
  for (const int64_t distance : siblings) sum = hn::LoadU(tag, to = own + distance) + sum;
  hn::StoreU(sum, tag, to);
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
