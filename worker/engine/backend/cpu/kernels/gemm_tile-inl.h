// The innermost loops of the matrix products. Highway includes this once for each instruction set,
// hence the toggle.
#if defined(DDP_GEMM_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DDP_GEMM_TILE_INL_H
#undef DDP_GEMM_TILE_INL_H
#else
#define DDP_GEMM_TILE_INL_H
#endif

#include <cstring>

#include "worker/engine/backend/cpu/kernels/elements-inl.h"
#include "worker/engine/backend/cpu/kernels/gemm.h"
#include "worker/engine/backend/cpu/kernels/lookahead.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

using Run = Patches::Run;

// The packed factor stays in the second-level cache.
constexpr int64_t kPackedWords = 64 * int64_t{1024};
constexpr int64_t kWidestStrip = 256;
constexpr int64_t kStripe =
    8 * int64_t{kWideRows};  // Of the other factor, where that is packed too.

// In bfloat16, a word holds the numbers of two neighbouring depths.
enum class Math { kFloats, kPairs, kNativePairs };

template <Math M>
using Element = std::conditional_t<M == Math::kFloats, float, Bfloat16>;

template <Math M>
constexpr int64_t kPerWord = M == Math::kFloats ? 1 : 2;

// Calls body(std::integral_constant<Math, ...>).
template <typename Body>
HWY_INLINE void WithMath(bool narrow, const Body& body) {
  if (!narrow) return body(std::integral_constant<Math, Math::kFloats>());
  if constexpr (HWY_TARGET == HWY_AVX3) {
    if (HasBfloat16Products()) return body(std::integral_constant<Math, Math::kNativePairs>());
  }
  body(std::integral_constant<Math, Math::kPairs>());
}

template <typename Tag, typename Words>
HWY_INLINE hn::Vec<Tag> Paired(Tag tag, Words earlier, Words later) {
  return hn::BitCast(tag, hn::Or(earlier, hn::ShiftLeft<16>(later)));
}

HWY_INLINE Vector SplatWord(uint32_t word) {
  return hn::BitCast(Floats(), hn::Set(WordsOf<Floats>(), word));
}

// One word of depth. VDPBF16PS is two fused multiply-adds, the upper halves' first, so a processor
// without it gets the same bits.
template <Math M, int R, int V, typename Left>
HWY_INLINE void MultiplyWord(Tile<R, V>& tile, const Left& left, const float* panel) {
  const auto right = [&](int v) HWY_ATTR { return Load(panel + v * kLanes); };
  if constexpr (M == Math::kFloats) {
    tile.MultiplyAdd(left, right);
  } else if constexpr (M == Math::kPairs) {
    const auto upper = [](Vector words) HWY_ATTR { return hn::And(words, SplatWord(0xffff0000)); };
    const auto lower = [](Vector words) HWY_ATTR {
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::BitCast(WordsOf<Floats>(), words)));
    };
    tile.MultiplyAdd([&](int r) HWY_ATTR { return upper(left(r)); },
                     [&](int v) HWY_ATTR { return upper(right(v)); });
    asm volatile("" ::: "memory");  // Keeping the words would spill the tile.
    tile.MultiplyAdd([&](int r) HWY_ATTR { return lower(left(r)); },
                     [&](int v) HWY_ATTR { return lower(right(v)); });
  } else {
#if HWY_TARGET == HWY_AVX3
    tile.MultiplyAdd(left, right, [](Vector a, Vector b, Vector sum) HWY_ATTR {
      asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
      return sum;
    });
#endif
  }
}

// One tile's rows times all panels of a packed block.
struct Pass {
  const void* rows[kWideRows];
  float* out[kWideRows];
  Bfloat16* rounded[kWideRows];  // Where the results go instead, if `rounds`.
  const Run* runs;
  int run_count;
  const float* packed;  // [panel][word][kPanel]
  int64_t words;
  int64_t columns;
  bool adds;  // To what `out` holds. Otherwise to the bias.
  Ending ending;
  bool rounds;
  Siblings siblings;
};

// Apart, so that it does not take registers from the loop that fills the tile.
HWY_NOINLINE inline void FinishRagged(const Pass& pass, int rows, int64_t column,
                                      const float* sums) {
  for (int r = 0; r < rows; ++r) {
    float* out = pass.out[r] + column;
    const float* base = pass.adds                     ? out
                        : pass.ending.bias == nullptr ? nullptr
                                                      : pass.ending.bias + column;
    ForEachFloat(pass.columns - column, [&](auto tag, int64_t i) HWY_ATTR {
      auto sum = hn::LoadU(tag, sums + r * kPanel + i);
      if (base != nullptr) sum = sum + hn::LoadU(tag, base + i);
      if (pass.ending.relu) sum = Relu(sum);
      pass.rounds ? StoreRounded(sum, tag, pass.rounded[r] + column + i)
                  : StoreSum(sum, tag, out + i, pass.siblings);
    });
  }
}

// Where a tile's rows come from.
enum class Rows {
  kRuns,     // Of an input, in whole words.
  kOddRuns,  // Of bfloat16, some of which begin or end within a word.
  kPacked,   // Neighbouring columns of a packed stripe, which is [word][kStripe].
};

template <Math M, bool kOdd, int R, int V>
HWY_INLINE void MultiplyRuns(Tile<R, V>& tile, const Pass& pass, const float* panels) {
  constexpr int64_t kEach = kPerWord<M>;
  for (const Run* run = pass.runs; run < pass.runs + pass.run_count; ++run) {
    const float* panel = panels + run->column / kEach * kPanel;
    const Element<M>* rows[R];
    DDP_UNROLL for (int r = 0; r < R; ++r) rows[r] =
        static_cast<const Element<M>*>(pass.rows[r]) + run->offset;
    const int64_t length = run->length;
    Lookahead::Cursor ahead = Lookahead::OfThisThread().Take(length / kEach);
    if constexpr (kOdd) {
      // One loop, because more copies of its body would push the tile out of the registers.
      for (int64_t k = -(run->column % 2); k < length; k += 2, panel += kPanel) {
        const int64_t lower = std::max<int64_t>(k, 0);
        const int64_t upper = std::min(k + 1, length - 1);
        const Vector kept = SplatWord((k < 0 ? 0 : 0xffff) | (k < upper ? 0xffff0000 : 0));
        ahead.Fetch();
        MultiplyWord<M>(
            tile,
            [&](int r) HWY_ATTR {
              return hn::And(kept, SplatWord(rows[r][lower] | uint32_t{rows[r][upper]} << 16));
            },
            panel);
      }
    } else {
      const auto step = [&](int64_t k) DDP_INLINED {
        ahead.Fetch();
        MultiplyWord<M>(
            tile,
            [&](int r) HWY_ATTR {
              float word = 0;
              std::memcpy(&word, rows[r] + k, sizeof word);
              return Splat(word);
            },
            panel);
      };
      if constexpr (kEach == 1) {
        _Pragma("GCC unroll 4") for (int64_t k = 0; k < length; ++k, panel += kPanel) step(k);
      } else {
        for (int64_t k = 0; k < length; k += 2, panel += kPanel) step(k);
      }
    }
  }
}

template <Math M, int R, int V>
HWY_INLINE void MultiplyStripe(Tile<R, V>& tile, const Pass& pass, const float* panel) {
  const auto* words = static_cast<const float*>(pass.rows[0]);
  Lookahead::Cursor ahead = Lookahead::OfThisThread().Take(pass.runs[0].length);
  _Pragma("GCC unroll 4") for (int64_t k = pass.runs[0].length; k > 0;
                               --k, words += kStripe, panel += kPanel) {
    ahead.Fetch();
    MultiplyWord<M>(
        tile, [&](int r) HWY_ATTR { return Splat(words[r]); }, panel);
  }
}

template <Math M, int R, int V, Rows kRows>
HWY_NOINLINE void MultiplyTile(const Pass& pass, int64_t column) {
  constexpr bool kStriped = kRows == Rows::kPacked;
  constexpr bool kMayRound = M != Math::kFloats && !kStriped;
  Tile<R, V> tile([](int, int) HWY_ATTR { return Zeros(); });
  const auto fetch = [&](auto* const* rows, int64_t distance) {
    DDP_UNROLL for (int r = 0; r < R; ++r) {
      DDP_UNROLL for (int64_t at = 0; at < V * kLanes; at += 64 / sizeof **rows)
          __builtin_prefetch(rows[r] + distance + column + at, 1);
    }
  };
  if constexpr (kStriped) {
    for (const int64_t distance : pass.siblings) fetch(pass.out, distance);
    if (pass.siblings.empty() || pass.adds) fetch(pass.out, 0);
    MultiplyStripe<M>(tile, pass, pass.packed + column * pass.words);
  } else {
    kMayRound&& pass.rounds ? fetch(pass.rounded, 0) : fetch(pass.out, 0);
    MultiplyRuns<M, kRows == Rows::kOddRuns>(tile, pass, pass.packed + column * pass.words);
  }
  if (column + V * kLanes > pass.columns) {
    float sums[R * kPanel];
    tile.ForEach([&](int r, int v, Vector sum)
                     HWY_ATTR { Store(sum, sums + r * kPanel + v * kLanes); });
    return FinishRagged(pass, R, column, sums);
  }
  float* out[R];
  DDP_UNROLL for (int r = 0; r < R; ++r) out[r] = pass.out[r] + column;
  const auto add = [&](int64_t distance) HWY_ATTR {
    tile.ForEach([&](int r, int v, Vector& sum)
                     HWY_ATTR { sum = sum + Load(out[r] + distance + v * kLanes); });
  };
  if (pass.adds) add(0);
  int64_t home = 0;
  if constexpr (kStriped) {
    for (const int64_t distance : pass.siblings) add(home = distance);
  } else {
    if (const float* bias = pass.ending.bias; bias != nullptr && !pass.adds)
      tile.ForEach([&](int, int v, Vector& sum)
                       HWY_ATTR { sum = sum + Load(bias + column + v * kLanes); });
    if (pass.ending.relu) tile.ForEach([](int, int, Vector& sum) HWY_ATTR { sum = Relu(sum); });
  }
  if (kMayRound && pass.rounds) {
    return tile.ForEach([&](int r, int v, Vector sum) HWY_ATTR {
      StoreRounded(sum, Floats(), pass.rounded[r] + column + v * kLanes);
    });
  }
  tile.ForEach([&](int r, int v, Vector sum) HWY_ATTR { Store(sum, out[r] + home + v * kLanes); });
}

template <Math M, int R, Rows kRows, int V = kWideVectors>
HWY_INLINE void MultiplyPanels(const Pass& pass, int64_t column = 0) {
  for (; pass.columns - column > (V - 1) * kLanes; column += kPanel)
    MultiplyTile<M, R, V, kRows>(pass, column);
  if constexpr (V > 1) {
    if (column < pass.columns) MultiplyPanels<M, R, kRows, V - 1>(pass, column);
  }
}

// The parts of `runs` within `columns`, counted from there.
inline int Clip(const std::vector<Run>& runs, Range columns, Run* clipped) {
  int count = 0;
  for (const Run& run : runs) {
    const int64_t first = std::max<int64_t>(run.column, columns.first);
    const int64_t end = std::min<int64_t>(run.column + run.length, columns.end);
    if (first >= end) continue;
    clipped[count++] = {static_cast<int32_t>(run.offset + first - run.column),
                        static_cast<int32_t>(first - columns.first),
                        static_cast<int32_t>(end - first)};
  }
  return count;
}

// The size that cuts `total` into the fewest pieces of at most `most`, all nearly equal.
inline int64_t BlockFor(int64_t total, int64_t most, int64_t multiple) {
  return RoundUp(DivideUp(total, DivideUp(total, most)), multiple);
}

// One word of every panel. word(tag, column) gives those from a column on.
template <typename Word>
HWY_INLINE void PackRow(int64_t columns, int64_t words, float* packed, const Word& word) {
  int64_t column = 0;
  for (; column + kPanel <= columns; column += kPanel) {
    DDP_UNROLL for (int v = 0; v < kWideVectors; ++v)
        Store(word(Floats(), column + v * kLanes), packed + column * words + v * kLanes);
  }
  if (column == columns) return;
  float* last = packed + column * words;
  if (columns % kLanes != 0) Store(Zeros(), last + (columns - column) / kLanes * kLanes);
  ForEachFloat(columns - column, [&](auto tag, int64_t i) HWY_ATTR {
    hn::StoreU(word(tag, column + i), tag, last + i);
  });
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
