#include "worker/engine/backend/cuda/fusion/tiling.h"

#include <algorithm>
#include <bit>

namespace ddp::engine::cuda {
namespace {

constexpr int64_t kWarp = 32;
constexpr int64_t kBlock = 256;
constexpr int64_t kLargestBlock = 512;
constexpr int64_t kWidestBlock = 128;  // Unless it must cover a row.

int64_t LanesFor(int64_t columns) { return columns % 8 == 0 ? 8 : 1; }

int64_t PowerOfTwoFrom(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

// All but the turns and the slices.
Tiling Across(int64_t rows, int64_t columns, bool reduces_rows) {
  Tiling tiling = {rows, columns, LanesFor(columns)};
  const int64_t packs = columns / tiling.lanes;
  if (packs <= kWarp || (packs > kWidestBlock && !reduces_rows)) {
    tiling.across = std::min(PowerOfTwoFrom(packs), kWarp);
    tiling.down = kBlock / tiling.across;
  } else {
    tiling.across = std::min(RoundUp(packs, kWarp), kLargestBlock);
    tiling.down = kLargestBlock / PowerOfTwoFrom(tiling.across);
  }
  (reduces_rows ? tiling.trips : tiling.tiles) = DivideUp(packs, tiling.across);
  return tiling;
}

// Enough blocks to fill any GPU, and few enough that their partial sums are small beside the
// matrix.
void Down(Tiling& tiling, bool sums_columns) {
  constexpr int64_t kThreads = kBlock * 1024;
  constexpr int64_t kMaxTurnsInOneSlice = 8;  // That spares a second kernel.
  constexpr int64_t kMaxTurns = 4;
  const int64_t all = DivideUp(tiling.rows, tiling.down);
  const int64_t even = DivideUp(all, DivideUp(kThreads, tiling.tiles * tiling.threads()));
  tiling.turns = !sums_columns                ? std::min(even, kMaxTurns)
                 : all <= kMaxTurnsInOneSlice ? all
                                              : std::max<int64_t>(even, 2);
  tiling.slices = DivideUp(all, tiling.turns);
}

}  // namespace

Tiling Tiling::For(const Fusion& fusion) {
  if (fusion.columns == 0) {
    const int64_t lanes = LanesFor(fusion.count);
    return {1, fusion.count, lanes, kBlock, 1, DivideUp(fusion.count / lanes, kBlock)};
  }
  const int64_t rows = fusion.count / fusion.columns;
  if (fusion.column_major) {
    constexpr int64_t kSector = 8;  // The floats that memory delivers at once.
    const int64_t across =
        std::clamp(PowerOfTwoFrom(fusion.columns), kWarp / kSector, kWidestBlock);
    return {rows,
            fusion.columns,
            1,
            across,
            kSector,
            1,
            DivideUp(rows, kSector),
            DivideUp(fusion.columns, across)};
  }
  Tiling tiling = Across(rows, fusion.columns, fusion.ReducesRows());
  Down(tiling, fusion.SumsColumns());
  return tiling;
}

int64_t Tiling::SlicesOf(int64_t rows, int64_t columns) {
  Tiling tiling = Across(rows, columns, false);
  Down(tiling, true);
  return tiling.slices;
}

bool Tiling::SumsBothWays(int64_t columns) { return columns / LanesFor(columns) <= kWidestBlock; }

}  // namespace ddp::engine::cuda
