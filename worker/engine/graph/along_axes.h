#pragma once

#include "worker/engine/graph/tensor.h"

// Operations along axes. Each works in the layout that its tensor already has.
namespace ddp::engine {

// Around `axis`, for a tensor whose axes are nested in `order`.
Slab SlabOf(const Shape& shape, const Shape& order, int64_t axis);

// These keep the axes, with size 1.
Tensor Sum(const Tensor& x, const Shape& axes);
Tensor Mean(const Tensor& x, const Shape& axes);
// With kMax, kMin or kMul.
Tensor Combine(Fn fn, const Tensor& x, const Shape& axes);

Tensor Concat(const std::vector<Tensor>& parts, int64_t axis);
Tensor Resample(const Tensor& x, int64_t axis, Taps taps);
// With zeros. A negative amount cuts.
Tensor Pad(const Tensor& x, int64_t axis, int64_t before, int64_t after);

// 0, 1, ... along `axis` of a tensor with `rank` axes.
Tensor Positions(int64_t count, int64_t axis, int64_t rank);

}  // namespace ddp::engine
