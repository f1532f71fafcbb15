#include "worker/engine/backend/cpu/kernels/gemm.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "worker/engine/backend/cpu/kernels/gemm.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "worker/engine/backend/cpu/kernels/gemm_tile-inl.h"
#include "worker/engine/backend/cpu/kernels/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ddp::engine::cpu::HWY_NAMESPACE {

constexpr int64_t kDeepest = 768;  // In words.
static_assert(kPackedWords <= kGemmScratchFloats);

// How a factor is cut into the blocks that are packed at a time.
struct Blocks {
  Blocks(const Patches& patches, const Factor& factor, bool narrow)
      : all_rows{0, patches.columns},
        all_columns{0, factor.columns},
        each(narrow ? 2 : 1),
        width(BlockFor(factor.columns, kWidestStrip, kPanel)),
        depth(BlockFor(patches.columns,
                       each * std::min(kPackedWords / RoundUp(width, kWidestPanel), kDeepest), 4)),
        strips(DivideUp(factor.columns, width)),
        levels(DivideUp(patches.columns, depth)) {}

  Range Rows(int64_t level) const { return Piece(all_rows, depth, level); }
  Range Columns(int64_t strip) const { return Piece(all_columns, width, strip); }
  int64_t Words(int64_t level) const { return DivideUp(Rows(level).size(), each); }
  int64_t Offset(int64_t strip, int64_t level) const {
    return (strip * levels + level) * width * depth / each;
  }

  Range all_rows, all_columns;
  int64_t each;  // Numbers in a word.
  int64_t width, depth, strips, levels;
};

void PackRows(const Factor& factor, const float* weights, Range rows, int64_t columns, bool narrow,
              float* packed) {
  const int64_t words = DivideUp(rows.size(), narrow ? 2 : 1);
  const auto row_at = [&](int64_t k) {
    const float* row =
        weights + k / factor.run * factor.run_pitch + k % factor.run * factor.row_pitch;
    for (int64_t at = 0; at < columns; at += 16)
      __builtin_prefetch(row + 4 * factor.row_pitch + at);
    return row;
  };
  for (int64_t k = rows.first; k < rows.end; packed += kPanel) {
    const float* row = row_at(k++);
    if (!narrow) {
      PackRow(columns, words, packed,
              [&](auto tag, int64_t i) HWY_ATTR { return hn::LoadU(tag, row + i); });
      continue;
    }
    const float* next = k < rows.end ? row_at(k++) : nullptr;
    PackRow(columns, words, packed, [&](auto tag, int64_t i) HWY_ATTR {
      return Paired(tag, RoundToHalves(tag, hn::LoadU(tag, row + i)),
                    RoundToHalves(tag, LoadOr(tag, next, i, 0)));
    });
  }
}

// At most kLanes columns, whose rows are neighbours in memory.
void PackColumnsInPairs(const float* weights, int64_t pitch, int64_t rows, int64_t columns,
                        float* packed) {
  constexpr int64_t kPitch = kDeepest + 16;
  HWY_ALIGN float words[kLanes * kPitch];
  for (int64_t column = 0; column < columns; ++column) {
    const Elements rounded(words + column * kPitch, true);
    CopyElements(weights + column * pitch, rows, rounded);
    rounded.halves()[rows] = 0;
  }
  asm volatile("" ::: "memory");  // They are read as another type.
  Transpose(words, kPitch, columns, DivideUp(rows, 2), packed, kPanel);
}

void PackBlock(const Factor& factor, const Blocks& blocks, const float* weights, int64_t strip,
               int64_t level, float* packed) {
  const Range rows = blocks.Rows(level);
  const int64_t columns = blocks.Columns(strip).size();
  const int64_t words = blocks.Words(level);
  const int64_t pitch = factor.column_pitch;
  weights += blocks.Columns(strip).first * pitch;
  if (pitch == 1) return PackRows(factor, weights, rows, columns, blocks.each == 2, packed);
  for (int64_t column = 0; column < columns; column += kPanel) {
    const int64_t count = std::min(kPanel, columns - column);
    const float* from = weights + column * pitch + rows.first;
    float* panel = packed + column * words;
    if (count % kLanes != 0) Fill(0, words * kPanel, panel);
    if (blocks.each == 1) Transpose<true>(from, pitch, count, words, panel, kPanel);
    for (int64_t i = 0; blocks.each == 2 && i < count; i += kLanes)
      PackColumnsInPairs(from + i * pitch, pitch, rows.size(), std::min(kLanes, count - i),
                         panel + i);
  }
}

int64_t PackedFloats(const Patches& patches, const Factor& factor, bool narrow) {
  const Blocks blocks(patches, factor, narrow);
  return blocks.Offset(blocks.strips, 0);
}

void PackFactor(const Patches& patches, const Factor& factor, bool narrow, const float* weights,
                int part, int parts, float* packed) {
  const Blocks blocks(patches, factor, narrow);
  Run runs[2 * kDeepest];
  for (int64_t index = part; index < blocks.strips * blocks.levels; index += parts) {
    const int64_t strip = index / blocks.levels;
    const int64_t level = index % blocks.levels;
    const auto uses = [&](const Patches::Region& region) {
      return Clip(region.runs, blocks.Rows(level), runs) > 0;
    };
    if (std::ranges::any_of(patches.regions, uses))
      PackBlock(factor, blocks, weights, strip, level, packed + blocks.Offset(strip, level));
  }
}

int64_t NarrowGemmScratchFloats(const Patches& patches, const Factor& factor) {
  const Blocks blocks(patches, factor, true);
  return kGemmScratchFloats + (blocks.levels > 1 ? patches.rows() * kWidestStrip : 0);
}

// Until a bfloat16 result is complete, its rows' sums lie in `partial`.
template <Math M>
void MultiplyRegion(const Patches::Region& region, Elements input, float* partial, Elements out,
                    Pass& pass) {
  [[maybe_unused]] const bool odd =
      std::any_of(pass.runs, pass.runs + pass.run_count,
                  [](const Run& run) { return (run.column | run.length) % 2 == 1; });
  ForEachTile<kWideRows>(0, std::ssize(region.sources), [&](auto rows, int64_t first) HWY_ATTR {
    constexpr int R = decltype(rows)::value;
    DDP_UNROLL for (int r = 0; r < R; ++r) {
      pass.rows[r] = static_cast<const Element<M>*>(input.data) + region.sources[first + r];
      const int64_t target = region.targets[first + r];
      if (M != Math::kFloats && out.narrow) {
        pass.out[r] = partial + (first + r) * RoundUp(pass.columns, kLanes);
        pass.rounded[r] = out.halves() + target;
      } else {
        pass.out[r] = static_cast<float*>(out.data) + target;
      }
    }
    if constexpr (M != Math::kFloats) {
      if (odd) return MultiplyPanels<M, R, Rows::kOddRuns>(pass);
    }
    MultiplyPanels<M, R, Rows::kRuns>(pass);
  });
}

void MultiplyPatches(const Patches& patches, Elements input, const Factor& factor, Weights weights,
                     Ending ending, float* scratch, Elements out) {
  const Blocks blocks(patches, factor, input.narrow);
  Run runs[2 * kDeepest];
  for (int64_t strip = 0; strip < blocks.strips; ++strip) {
    const Range columns = blocks.Columns(strip);
    for (int64_t level = 0; level < blocks.levels; ++level) {
      const Range rows = blocks.Rows(level);
      const float* packed =
          weights.packed == nullptr ? nullptr : weights.packed + blocks.Offset(strip, level);
      float* next_partial = scratch + kGemmScratchFloats;
      for (const Patches::Region& region : patches.regions) {
        float* partial =
            std::exchange(next_partial, next_partial + region.sources.size() * kWidestStrip);
        const int count = Clip(region.runs, rows, runs);
        const bool blank = region.runs.empty();
        if (count == 0 && !(blank && level == 0)) continue;
        if (count > 0 && packed == nullptr) {
          PackBlock(factor, blocks, weights.plain, strip, level, scratch);
          packed = scratch;
        }
        const bool last =
            blank || region.runs.back().column + region.runs.back().length <= rows.end;
        Pass pass = {.runs = runs,
                     .run_count = count,
                     .packed = packed,
                     .words = blocks.Words(level),
                     .columns = columns.size(),
                     .adds = !blank && region.runs[0].column < rows.first,
                     .ending = {ending.bias == nullptr ? nullptr : ending.bias + columns.first,
                                ending.relu && last},
                     .rounds = out.narrow && last};
        WithMath(input.narrow, [&](auto math) HWY_ATTR {
          MultiplyRegion<decltype(math)::value>(region, input, partial, out + columns.first, pass);
        });
      }
    }
  }
}

}  // namespace ddp::engine::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ddp::engine::cpu {

HWY_EXPORT(PackedFloats);
HWY_EXPORT(PackFactor);
HWY_EXPORT(NarrowGemmScratchFloats);
HWY_EXPORT(MultiplyPatches);

int64_t PackedFloats(const Patches& patches, const Factor& factor, bool narrow) {
  return HWY_DYNAMIC_DISPATCH(PackedFloats)(patches, factor, narrow);
}

void PackFactor(const Patches& patches, const Factor& factor, bool narrow, const float* weights,
                int part, int parts, float* packed) {
  HWY_DYNAMIC_DISPATCH(PackFactor)(patches, factor, narrow, weights, part, parts, packed);
}

int64_t NarrowGemmScratchFloats(const Patches& patches, const Factor& factor) {
  return HWY_DYNAMIC_DISPATCH(NarrowGemmScratchFloats)(patches, factor);
}

void MultiplyPatches(const Patches& patches, Elements input, const Factor& factor, Weights weights,
                     Ending ending, float* scratch, Elements out) {
  HWY_DYNAMIC_DISPATCH(MultiplyPatches)(patches, input, factor, weights, ending, scratch, out);
}

}  // namespace ddp::engine::cpu
#endif
