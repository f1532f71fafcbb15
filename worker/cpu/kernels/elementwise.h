#pragma once

#include <cstdint>

// These work in any layout, and an output may be one of the inputs.

namespace ddp::cpu {

void Add(const float* a, const float* b, int64_t count, float* out);

void Relu(const float* x, int64_t count, float* y);

void ReluGradient(const float* dy, const float* y, int64_t count, float* dx);

}  // namespace ddp::cpu
