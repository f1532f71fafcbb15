#pragma once

#include <cstdint>

// Products of matrices that already lie in the cache, so nothing is packed.
namespace ddp::engine::cpu {

// Rows of `right` and `out` have room for a multiple of kWidestLanes, and what lies there is lost.
struct SmallGemm {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  const float* left = nullptr;  // Element (i, k) is at i * left_pitch + k * left_step.
  int64_t left_pitch = 0;
  int64_t left_step = 1;
  const float* right = nullptr;
  int64_t right_pitch = 0;
  float* out = nullptr;
  int64_t out_pitch = 0;
  float scale = 1;
  bool adds = false;
};

// out = scale * left * right, on top of what it holds if `adds`.
void Multiply(const SmallGemm& gemm);

// to[column][row] = from[row][column]
void TransposeMatrix(const float* from, int64_t from_pitch, int64_t rows, int64_t columns,
                     float* to, int64_t to_pitch);

}  // namespace ddp::engine::cpu
