#pragma once

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/graph/graph.h"

// Kernels that move and add, as the operators of graph.h say.
namespace ddp::engine::cpu {

// `out` may be one of the inputs.
void Add(const float* a, const float* b, int64_t count, float* out);
// Takes a part of a micro-batch's sums, which belongs at `own`, to where the tree wants it.
void AddToSiblings(const float* sums, int64_t count, float* own, Siblings siblings);
void Convert(Elements from, int64_t count, Elements to);
void ConvertRows(Elements from, int64_t from_pitch, int64_t rows, int64_t columns, Elements to,
                 int64_t to_pitch);

// The two views have been coalesced together.
void PlacePart(const Strided& source, const float* from, const Strided& target, bool adds,
               float* to);
void SumSlab(const Slab& slab, Elements x, float* y);
void ResampleSlab(const Slab& slab, const Taps& taps, const float* x, float* y);
void GatherSlab(const Slab& slab, const Strided& picks, const float* table, const float* indices,
                float* y);
void ScatterSlab(const Slab& slab, const Strided& picks, Fn combine, const float* updates,
                 const float* indices, float* table);

}  // namespace ddp::engine::cpu
