// The product of gemm.h that gives a weight's gradient. It packs both of its factors.

#include "worker/engine/backend/cpu/kernels/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/correlate.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/gemm_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

constexpr int64_t kDeepestStripe = 256;  // In words.
static_assert(kPackedWords + kDeepestStripe * kStripe <= kGemmScratchFloats);

// Collects rows of the patches in a packed block, and multiplies each block as it fills.
template <Math M>
class Correlator {
 public:
  using T = Element<M>;
  static constexpr int64_t kEach = kPerWord<M>;

  // `rows` will come. `out` is `count` rows of this strip.
  Correlator(int64_t rows, int64_t columns, int64_t count, int64_t pitch, bool adds,
             Siblings siblings, float* scratch, float* out)
      : left_(rows),
        count_(count),
        pitch_(pitch),
        siblings_(siblings),
        scratch_(scratch),
        out_(out),
        pass_{.runs = &whole_,
              .run_count = 1,
              .packed = scratch,
              .words = BlockFor(DivideUp(rows, kEach), kDeepestStripe, 1),
              .columns = columns,
              .adds = adds} {}

  // Which of a word's rows comes next.
  int64_t half() const { return taken_ % kEach; }

  // `row` must stay until its word is complete.
  HWY_INLINE void Take(const T* row, const T* other) {
    pending_[half()] = row;
    others_[taken_++] = other;
    if (--left_ > 0 && half() != 0) return;
    if (half() != 0) pending_[1] = others_[taken_++] = nullptr;
    PackRow(pass_.columns, pass_.words, scratch_ + (taken_ / kEach - 1) * kPanel,
            [&](auto tag, int64_t i) HWY_ATTR { return Word(tag, pending_, i); });
    if (left_ == 0 || taken_ == pass_.words * kEach) MultiplyBlock();
  }

 private:
  template <typename Tag>
  HWY_INLINE static hn::Vec<Tag> Word(Tag tag, const T* const* rows, int64_t i) {
    if constexpr (kEach == 1) {
      return hn::LoadU(tag, rows[0] + i);
    } else {
      return Paired(tag, LoadHalves(tag, rows[0] + i),
                    rows[1] == nullptr ? hn::Zero(WordsOf<Tag>()) : LoadHalves(tag, rows[1] + i));
    }
  }

  void PackStripe(Range part, float* stripe) const {
    constexpr int64_t kRowsAhead = 8;
    for (int64_t k = 0; k < taken_; k += kEach, stripe += kStripe) {
      const T* rows[2] = {others_[k], others_[k + kEach - 1]};
      ForEachFloat(part.size(), [&](auto tag, int64_t i) HWY_ATTR {
        hn::StoreU(Word(tag, rows, part.first + i), tag, stripe + i);
      });
      for (int64_t ahead = k + kRowsAhead; ahead < std::min(k + kRowsAhead + kEach, taken_ - 1);
           ++ahead) {
        for (int64_t at = 0; at < kStripe; at += 16 * kEach)
          __builtin_prefetch(others_[ahead] + part.first + at);
      }
    }
  }

  HWY_NOINLINE void MultiplyBlock() {
    float* stripe = scratch_ + kPackedWords;
    whole_.length = static_cast<int32_t>(taken_ / kEach);
    if (left_ == 0) pass_.siblings = siblings_;
    for (int64_t index = 0; index * kStripe < count_; ++index) {
      const Range part = Piece({0, count_}, kStripe, index);
      PackStripe(part, stripe);
      ForEachTile<kWideRows>(0, part.size(), [&](auto rows, int64_t row) HWY_ATTR {
        constexpr int R = decltype(rows)::value;
        pass_.rows[0] = stripe + row;
        DDP_UNROLL for (int r = 0; r < R; ++r) pass_.out[r] =
            out_ + (part.first + row + r) * pitch_;
        MultiplyPanels<M, R, Rows::kPacked>(pass_);
      });
    }
    pass_.adds = true;
    taken_ = 0;
  }

  int64_t left_;
  const int64_t count_, pitch_;
  const Siblings siblings_;
  float* const scratch_;
  float* const out_;
  Run whole_ = {};
  Pass pass_;
  int64_t taken_ = 0;  // Rows in the block.
  const T* pending_[2];
  const T* others_[kDeepestStripe * kEach];
};

template <Math M>
void FeedRegion(const Patches::Region& region, const Run* runs, int run_count, int64_t columns,
                const Element<M>* input, const Element<M>* other,
                Element<M> (*gathered)[kWidestStrip], Correlator<M>& correlator) {
  const int64_t rows = std::ssize(region.sources);
  const bool in_place = runs[0].length == columns;
  for (int64_t row = 0; row < rows; ++row) {
    const Element<M>* source = input + region.sources[row];
    Element<M>* copy = gathered[correlator.half()];
    if (!in_place && row < 2) std::fill_n(copy, columns, 0);
    for (int i = 0; !in_place && i < run_count; ++i) {
      ForEachFloat(runs[i].length, [from = source + runs[i].offset, to = copy + runs[i].column](
                                       auto tag, int64_t at) HWY_ATTR {
        constexpr hn::Rebind<Element<M>, decltype(tag)> kSame;
        hn::StoreU(hn::LoadU(kSame, from + at), kSame, to + at);
      });
    }
    const Element<M>* ahead = input + region.sources[std::min(row + 4, rows - 1)] + runs[0].offset;
    for (int64_t at = 0; at < runs[0].length; at += 64 / sizeof *ahead)
      __builtin_prefetch(ahead + at);
    correlator.Take(in_place ? source + runs[0].offset : copy, other + region.targets[row]);
  }
}

void CorrelatePatches(const Patches& patches, Elements input, Elements other, int64_t count,
                      bool adds, Siblings siblings, float* scratch, float* out) {
  const int64_t width = BlockFor(patches.columns, kWidestStrip, kWidestPanel);
  Run runs[kWidestStrip];
  for (int64_t strip = 0; strip * width < patches.columns; ++strip) {
    const Range columns = Piece({0, patches.columns}, width, strip);
    int64_t rows = 0;
    for (const Patches::Region& region : patches.regions) {
      if (Clip(region.runs, columns, runs) > 0) rows += std::ssize(region.sources);
    }
    // These taps see only padding. If no earlier call saw more, the siblings hold zeros too.
    for (int64_t i = 0; rows == 0 && adds != siblings.empty() && i < count; ++i) {
      float* row = out + i * patches.columns + columns.first;
      ForEachFloat(columns.size(), [&](auto tag, int64_t at) HWY_ATTR {
        StoreSum(adds ? hn::LoadU(tag, row + at) : hn::Zero(tag), tag, row + at, siblings);
      });
    }
    if (rows == 0) continue;
    WithMath(input.narrow, [&](auto math) HWY_ATTR {
      constexpr Math M = decltype(math)::value;
      Correlator<M> correlator(rows, columns.size(), count, patches.columns, adds, siblings,
                               scratch, out + columns.first);
      Element<M> gathered[2][kWidestStrip];
      for (const Patches::Region& region : patches.regions) {
        const int run_count = Clip(region.runs, columns, runs);
        if (run_count == 0) continue;
        FeedRegion<M>(region, runs, run_count, columns.size(),
                      static_cast<const Element<M>*>(input.data),
                      static_cast<const Element<M>*>(other.data), gathered, correlator);
      }
    });
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(CorrelatePatches);

void CorrelatePatches(const Patches& patches, Elements input, Elements other, int64_t count,
                      bool adds, Siblings siblings, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(CorrelatePatches)
  (patches, input, other, count, adds, siblings, scratch, out);
}

}  // namespace ddp::engine::cpu
#endif
