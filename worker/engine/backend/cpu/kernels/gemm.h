#pragma once

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/backend/cpu/kernels/patches.h"

// Matrix products with channels in the vector lanes. Blocks have fixed sizes, so the order of a sum
// depends on the shapes alone, not on the processor's caches or vectors. If the input is bfloat16,
// so is the other factor, and the sums are still float32.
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

struct Weights {
  const float* plain = nullptr;
  const float* packed = nullptr;  // By PackFactor. If null, each call packs them block by block.
};

struct Ending {
  const float* bias = nullptr;
  bool relu = false;
};

int64_t PackedFloats(const Patches& patches, const Factor& factor, bool narrow);
// Each of `parts` calls packs its own share, of those blocks that the patches use.
void PackFactor(const Patches& patches, const Factor& factor, bool narrow, const float* weights,
                int part, int parts, float* packed);

// What MultiplyPatches needs if its result is bfloat16.
int64_t NarrowGemmScratchFloats(const Patches& patches, const Factor& factor);

// Each row's target in `out` = that row of `input`, times the factor.
void MultiplyPatches(const Patches& patches, Elements input, const Factor& factor, Weights weights,
                     Ending ending, float* scratch, Elements out);

// out[i][column] = the sum over the rows of other[target + i] * that row of `input`, on top
// of what it holds if `adds`. With siblings, that goes into the tree and `out` is left undefined.
void CorrelatePatches(const Patches& patches, Elements input, Elements other, int64_t count,
                      bool adds, Siblings siblings, float* scratch, float* out);

}  // namespace ddp::engine::cpu
