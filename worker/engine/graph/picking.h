#pragma once

#include "worker/engine/graph/tensor.h"

// Reading and writing at indices, and finding them.
namespace ddp::engine {

// ONNX's operators of these names.
Tensor Gather(const Tensor& table, int64_t axis, const Tensor& indices);
Tensor GatherElements(const Tensor& table, int64_t axis, const Tensor& indices);
// `combine` is kAdd, kMul, kMax or kMin; or kReplace, with which the last update of a place wins.
Tensor ScatterElements(const Tensor& table, int64_t axis, const Tensor& indices,
                       const Tensor& updates, Fn combine);

// The positions along `axis` of the `count` largest or smallest elements, in order.
Tensor TopIndices(const Tensor& x, int64_t axis, int64_t count, bool largest);
// kTopK on the host.
void RankRows(const Slab& slab, int64_t count, bool largest, const float* x, float* indices);

}  // namespace ddp::engine
