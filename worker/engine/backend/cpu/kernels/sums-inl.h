// Sums across lanes, in one order for every width of vector. Highway includes this once for each
// instruction set, hence the toggle.
#if defined(DDP_SUMS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_SUMS_INL_H
#undef DDP_SUMS_INL_H
#else
#define DDP_SUMS_INL_H
#endif

#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

// kCount running sums, in as many vectors as that takes.
template <size_t kCount>
struct LaneSums {
  using Tag = hn::CappedTag<float, kCount>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());
  static constexpr int64_t kVectors = kCount / kWidth;

  HWY_INLINE LaneSums() {
    DDP_UNROLL for (int64_t i = 0; i < kVectors; ++i) vectors[i] = hn::Zero(Tag());
  }

  // Adds the terms from `index` on, one to each sum, and returns where they end.
  template <typename Term>
  HWY_INLINE int64_t Add(int64_t index, const Term& term) {
    DDP_UNROLL for (int64_t i = 0; i < kVectors; ++i) vectors[i] =
        vectors[i] + term(Tag(), index + i * kWidth);
    return index + int64_t{kCount};
  }

  // Adds the upper half of the sums to the lower, until one is left. The terms [index, end), which
  // are fewer than the sums, join in wherever they fill a half.
  template <typename Term>
  HWY_INLINE float Fold(int64_t index, int64_t end, const Term& term) const {
    if constexpr (kCount == 1) {
      return hn::GetLane(vectors[0]);
    } else {
      LaneSums<kCount / 2> half;
      if constexpr (kVectors > 1) {
        DDP_UNROLL for (int64_t i = 0; i < kVectors / 2; ++i) half.vectors[i] =
            vectors[i] + vectors[i + kVectors / 2];
      } else {
#if HWY_TARGET != HWY_SCALAR
        const hn::Half<Tag> narrow;
        half.vectors[0] = hn::LowerHalf(narrow, vectors[0]) + hn::UpperHalf(narrow, vectors[0]);
#endif
      }
      if (end - index >= int64_t{kCount / 2}) index = half.Add(index, term);
      return half.Fold(index, end, term);
    }
  }

  hn::Vec<Tag> vectors[kVectors];
};

// The sum of term(tag, index) over [0, count).
template <typename Term>
HWY_INLINE float SumOver(int64_t count, const Term& term) {
  constexpr int64_t kSums = 2 * kWidestLanes;  // So that even the widest adder never waits.
  LaneSums<kSums> sums;
  int64_t index = 0;
  while (index + kSums <= count) index = sums.Add(index, term);
  return sums.Fold(index, count, term);
}

// The sum of all lanes of `groups` vectors, which lie `pitch` floats apart. Groups that it would
// take to fill the widest vector count as zeros.
HWY_INLINE float SumOfGroups(const float* first, int64_t groups, int64_t pitch) {
  using Sums = LaneSums<kWidestLanes>;
  Sums sums;
  for (int64_t group = 0; group < groups; group += Sums::kVectors) {
    DDP_UNROLL for (int64_t i = 0; i < Sums::kVectors; ++i) {
      if (group + i < groups) sums.vectors[i] = sums.vectors[i] + Load(first + (group + i) * pitch);
    }
  }
  // A sum that underflows is -0, and a spare lane's zero would have made it +0.
  return sums.Fold(0, 0, [](auto tag, int64_t) HWY_ATTR { return hn::Zero(tag); }) + 0.0F;
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
