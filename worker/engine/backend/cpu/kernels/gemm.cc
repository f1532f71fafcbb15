#include "worker/engine/backend/cpu/kernels/gemm.h"

#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/gemm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/transpose-inl.h"
#include "worker/engine/backend/cpu/kernels/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

using Run = Patches::Run;

// The packed factor stays in the second-level cache, and a tile's rows in the first.
constexpr int64_t kPackedFloats = 64 * int64_t{1024};
constexpr int64_t kDeepest = 768;
constexpr int64_t kStripe =
    8 * int64_t{kWideRows};  // Of the other factor, where that is packed too.
static_assert(kPackedFloats + 256 * kStripe <= kGemmScratchFloats);
constexpr int kMaxRuns = kDeepest;

// One tile's rows times all panels of a packed block.
struct Pass {
  const float* rows[kWideRows];
  float* out[kWideRows];
  const Run* runs;
  int run_count;
  const float* packed;  // [panel][depth][kPanel]
  int64_t depth;
  int64_t columns;
  bool adds;  // To what `out` holds. Otherwise to the bias.
  Ending ending;
};

// Apart, so that it does not take registers from the loop that fills the tile.
HWY_NOINLINE void FinishRagged(const Pass& pass, int rows, int64_t column, const float* sums) {
  for (int r = 0; r < rows; ++r) {
    float* out = pass.out[r] + column;
    const float* base = pass.adds                     ? out
                        : pass.ending.bias == nullptr ? nullptr
                                                      : pass.ending.bias + column;
    ForEachFloat(pass.columns - column, [&](auto tag, int64_t i) HWY_ATTR {
      auto sum = hn::LoadU(tag, sums + r * kPanel + i);
      if (base != nullptr) sum = sum + hn::LoadU(tag, base + i);
      hn::StoreU(pass.ending.relu ? Relu(sum) : sum, tag, out + i);
    });
  }
}

// A row's next value is kStep floats on.
template <int R, int V, int64_t kStep>
HWY_NOINLINE void MultiplyTile(const Pass& pass, int64_t column) {
  Tile<R, V> tile([](int, int) HWY_ATTR { return Zeros(); });
  DDP_UNROLL for (int r = 0; r < R; ++r) __builtin_prefetch(pass.out[r] + column, 1);
  for (const Run* run = pass.runs; run < pass.runs + pass.run_count; ++run) {
    const float* panel = pass.packed + column * pass.depth + run->column * kPanel;
    const float* rows[R];
    DDP_UNROLL for (int r = 0; r < R; ++r) rows[r] =
        (kStep == 1 ? pass.rows[r] : pass.rows[0] + r) + run->offset;
    const int64_t end = run->length * kStep;
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < end; k += kStep, panel += kPanel) {
      tile.MultiplyAdd([&](int r) HWY_ATTR { return Splat(rows[r][k]); },
                       [&](int v) HWY_ATTR { return Load(panel + v * kLanes); });
    }
  }
  if (column + V * kLanes > pass.columns) {
    float sums[R * kPanel];
    tile.ForEach([&](int r, int v, Vector sum)
                     HWY_ATTR { Store(sum, sums + r * kPanel + v * kLanes); });
    return FinishRagged(pass, R, column, sums);
  }
  if (pass.adds) {
    tile.ForEach([&](int r, int v, Vector& sum)
                     HWY_ATTR { sum = sum + Load(pass.out[r] + column + v * kLanes); });
  } else if (const float* bias = pass.ending.bias; bias != nullptr) {
    tile.ForEach([&](int, int v, Vector& sum)
                     HWY_ATTR { sum = sum + Load(bias + column + v * kLanes); });
  }
  if (pass.ending.relu) tile.ForEach([](int, int, Vector& sum) HWY_ATTR { sum = Relu(sum); });
  tile.ForEach([&](int r, int v, Vector sum)
                   HWY_ATTR { Store(sum, pass.out[r] + column + v * kLanes); });
}

template <int R, int64_t kStep, int V = kWideVectors>
HWY_INLINE void MultiplyPanels(const Pass& pass, int64_t column = 0) {
  for (; pass.columns - column > (V - 1) * kLanes; column += kPanel)
    MultiplyTile<R, V, kStep>(pass, column);
  if constexpr (V > 1) {
    if (column < pass.columns) MultiplyPanels<R, kStep, V - 1>(pass, column);
  }
}

// The parts of `runs` within `columns`, counted from there.
int Clip(const std::vector<Run>& runs, Range columns, Run* clipped) {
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
int64_t BlockFor(int64_t total, int64_t most, int64_t multiple) {
  return RoundUp(DivideUp(total, DivideUp(total, most)), multiple);
}

HWY_INLINE void PackRow(const float* row, int64_t columns, int64_t depth, float* packed) {
  int64_t column = 0;
  for (; column + kPanel <= columns; column += kPanel) {
    DDP_UNROLL for (int v = 0; v < kWideVectors; ++v)
        Store(Load(row + column + v * kLanes), packed + column * depth + v * kLanes);
  }
  if (column == columns) return;
  Fill(0, kPanel, packed + column * depth);
  Copy(row + column, columns - column, packed + column * depth);
}

void PackFactor(const Factor& factor, const float* weights, Range rows, Range columns,
                float* packed) {
  const int64_t depth = rows.size();
  weights += columns.first * factor.column_pitch;
  if (factor.column_pitch == 1) {
    for (int64_t k = rows.first; k < rows.end; ++k) {
      const float* row =
          weights + k / factor.run * factor.run_pitch + k % factor.run * factor.row_pitch;
      for (int64_t at = 0; at < columns.size(); at += 16)
        __builtin_prefetch(row + 4 * factor.row_pitch + at);
      PackRow(row, columns.size(), depth, packed + (k - rows.first) * kPanel);
    }
    return;
  }
  for (int64_t column = 0; column < columns.size(); column += kPanel) {
    const int64_t count = std::min(kPanel, columns.size() - column);
    if (count % kLanes != 0) Fill(0, depth * kPanel, packed + column * depth);
    Transpose<true>(weights + column * factor.column_pitch + rows.first, factor.column_pitch, count,
                    depth, packed + column * depth, kPanel);
  }
}

void MultiplyRegion(const Patches::Region& region, const float* input, float* out, Pass& pass) {
  ForEachTile<kWideRows>(0, std::ssize(region.sources), [&](auto rows, int64_t first) HWY_ATTR {
    constexpr int R = decltype(rows)::value;
    DDP_UNROLL for (int r = 0; r < R; ++r) {
      pass.rows[r] = input + region.sources[first + r];
      pass.out[r] = out + region.targets[first + r];
    }
    MultiplyPanels<R, 1>(pass);
  });
}

void MultiplyPatches(const Patches& patches, const float* input, const Factor& factor,
                     const float* weights, Ending ending, float* scratch, float* out) {
  const int64_t width = BlockFor(factor.columns, 256, kPanel);
  const int64_t deepest = std::min(kPackedFloats / RoundUp(width, kWidestPanel), kDeepest);
  const int64_t depth = BlockFor(patches.columns, deepest, 4);
  Run runs[kMaxRuns];
  for (int64_t strip = 0; strip * width < factor.columns; ++strip) {
    const Range columns = Piece({0, factor.columns}, width, strip);
    for (int64_t block = 0; block * depth < patches.columns; ++block) {
      const Range rows = Piece({0, patches.columns}, depth, block);
      bool packed = false;
      for (const Patches::Region& region : patches.regions) {
        const int count = Clip(region.runs, rows, runs);
        const bool blank = region.runs.empty();
        if (count == 0 && !(blank && block == 0)) continue;
        if (count > 0 && !std::exchange(packed, true))
          PackFactor(factor, weights, rows, columns, scratch);
        const bool last =
            blank || region.runs.back().column + region.runs.back().length <= rows.end;
        Pass pass = {
            {},
            {},
            runs,
            count,
            scratch,
            rows.size(),
            columns.size(),
            !blank && region.runs[0].column < rows.first,
            {ending.bias == nullptr ? nullptr : ending.bias + columns.first, ending.relu && last}};
        MultiplyRegion(region, input, out + columns.first, pass);
      }
    }
  }
}

// Adds one packed block of patches, whose rows pair with `others`, to `out`.
void CorrelateBlock(const float* const* others, int64_t count, int64_t pitch, float* stripe,
                    float* out, Pass& pass) {
  const int64_t depth = pass.runs[0].length;
  for (int64_t first = 0; first < count; first += kStripe) {
    const int64_t height = std::min(kStripe, count - first);
    // As [tile][k][row], so that a tile's part has no gaps and stays in the first-level cache.
    for (int64_t k = 0; k < depth; ++k) {
      const float* from = others[k] + first;
      ForEachTile<kWideRows>(0, height, [&](auto rows, int64_t row) HWY_ATTR {
        std::memcpy(stripe + row * depth + k * rows, from + row, rows * sizeof(float));
      });
      for (int64_t at = 0; at < kStripe; at += 16)
        __builtin_prefetch(others[std::min(k + 8, depth - 1)] + first + at);
    }
    ForEachTile<kWideRows>(0, height, [&](auto rows, int64_t row) HWY_ATTR {
      constexpr int R = decltype(rows)::value;
      pass.rows[0] = stripe + row * depth;
      DDP_UNROLL for (int r = 0; r < R; ++r) pass.out[r] = out + (first + row + r) * pitch;
      MultiplyPanels<R, R>(pass);
    });
  }
}

void CorrelatePatches(const Patches& patches, const float* input, const float* other, int64_t count,
                      bool adds, float* scratch, float* out) {
  constexpr int64_t kWidest = 256;
  constexpr int64_t kDepth = 256;
  const int64_t width = BlockFor(patches.columns, kWidest, kWidestPanel);
  Run runs[kWidest];
  float gathered[kWidest];
  const float* others[kDepth];
  for (int64_t strip = 0; strip * width < patches.columns; ++strip) {
    const Range columns = Piece({0, patches.columns}, width, strip);
    int64_t left = 0;
    for (const Patches::Region& region : patches.regions) {
      if (Clip(region.runs, columns, runs) > 0) left += std::ssize(region.sources);
    }
    for (int64_t i = 0; left == 0 && !adds && i < count; ++i)
      Fill(0, columns.size(), out + i * patches.columns + columns.first);
    if (left == 0) continue;
    const int64_t depth = BlockFor(left, kDepth, 1);
    Run whole = {};
    Pass pass = {{}, {}, &whole, 1, scratch, depth, columns.size(), adds, {}};
    for (const Patches::Region& region : patches.regions) {
      const int run_count = Clip(region.runs, columns, runs);
      Fill(0, columns.size(), gathered);
      const int64_t rows = run_count > 0 ? std::ssize(region.sources) : 0;
      for (int64_t row = 0; row < rows; ++row) {
        const float* source = input + region.sources[row];
        const bool in_place = runs[0].length == columns.size();
        for (int i = 0; !in_place && i < run_count; ++i)
          Copy(source + runs[i].offset, runs[i].length, gathered + runs[i].column);
        const float* ahead = input + region.sources[std::min(row + 4, rows - 1)] + runs[0].offset;
        for (int64_t at = 0; at < runs[0].length; at += 16) __builtin_prefetch(ahead + at);
        PackRow(in_place ? source + runs[0].offset : gathered, columns.size(), depth,
                scratch + whole.length * kPanel);
        others[whole.length++] = other + region.targets[row];
        if (--left > 0 && whole.length < depth) continue;
        CorrelateBlock(others, count, patches.columns, scratch + kPackedFloats, out + columns.first,
                       pass);
        pass.adds = true;
        whole.length = 0;
      }
    }
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(MultiplyPatches);
HWY_EXPORT(CorrelatePatches);

void MultiplyPatches(const Patches& patches, const float* input, const Factor& factor,
                     const float* weights, Ending ending, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyPatches)(patches, input, factor, weights, ending, scratch, out);
}

void CorrelatePatches(const Patches& patches, const float* input, const float* other, int64_t count,
                      bool adds, float* scratch, float* out) {
  HWY_DYNAMIC_DISPATCH(CorrelatePatches)(patches, input, other, count, adds, scratch, out);
}

}  // namespace ddp::engine::cpu
#endif
