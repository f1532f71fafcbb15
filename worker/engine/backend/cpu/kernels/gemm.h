#pragma once

#include "worker/engine/backend/cpu/kernels/patches.h"

// Matrix products with channels in the vector lanes. Blocks have fixed sizes, so the order of a sum
// depends on the shapes alone, not on the processor's caches or vectors.
namespace ddp::engine::cpu {

inline constexpr int64_t kGemmScratchFloats = 80 * int64_t{1024};

// A matrix with `columns` columns. Row k starts at k / run * run_pitch + k % run * row_pitch.
// Either its columns or, with one run, its rows are neighbours in memory.
struct Factor {
  int64_t columns = 0;
  int64_t row_pitch = 0;
  int64_t column_pitch = 1;
  int64_t run = std::numeric_limits<int64_t>::max();
  int64_t run_pitch = 0;
};

struct Ending {
  const float* bias = nullptr;
  bool relu = false;
};

// Each row's target in `out` = that row of `input`, times the factor.
void MultiplyPatches(const Patches& patches, const float* input, const Factor& factor,
                     const float* weights, Ending ending, float* scratch, float* out);

// out[i][column] = the sum over the rows of other[target + i] * that row of `input`, on top
// of what it holds if `adds`.
void CorrelatePatches(const Patches& patches, const float* input, const float* other, int64_t count,
                      bool adds, float* scratch, float* out);

}  // namespace ddp::engine::cpu
