#pragma once

#include <functional>
#include <optional>

#include "worker/engine/graph/tensor.h"

// Keeps tensors of integers exact. integer_function.h says how they are stored.
namespace ddp::engine {

// Floats with one more axis, at the end, for the parts.
Tensor PartsOf(const Tensor& x);
Tensor FromParts(const Tensor& parts, Element type);

// As Apply. Empty if float arithmetic is exact for these operands, or is what they call for.
std::optional<Tensor> ApplyToIntegers(Fn fn, const std::vector<Tensor>& operands);

// ONNX's Cast.
Tensor Convert(const Tensor& x, Element to);

// For a `sum` that adds at most `terms` floats for each result, and leaves the last axis alone. It
// gets the digits of `x` along that axis, which are short enough to add up exactly.
Tensor SumByDigits(const Tensor& x, int64_t terms, const std::function<Tensor(const Tensor&)>& sum);

}  // namespace ddp::engine
