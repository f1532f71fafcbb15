#pragma once

#include "worker/engine/backend/cpu/kernels/conv.h"

// Winograd's F(4, 5) along the rows of a narrow convolution with five columns of weights. Four
// outputs take 8 multiplications for each row of weights in place of 20. At each of the 8 points,
// what remains is a LaneConv with one column of weights. The functions mirror those of conv.h.
namespace ddp::engine::cpu {

// Whether the method applies, and repays its transforms.
bool SuitsRowWinograd(const Window& window);

struct RowWinograd {
  explicit RowWinograd(const Window& whole);

  int64_t weight_points() const;  // Floats for TransformWeights, and vectors of partial sums.
  int64_t scratch_floats() const;

  Window window;
  int64_t tiles;  // In a row.
  LaneConv at_a_point;
  int64_t filters;  // Rows of weights.
};

void TransformWeights(const RowWinograd& conv, const float* weight, float* points);

void ConvForward(const RowWinograd& conv, const float* x, const float* points, const float* bias,
                 bool relu, float* scratch, float* y);
void ConvInputGradient(const RowWinograd& conv, const float* dy, const float* points,
                       float* scratch, float* dx);
void ConvWeightGradient(const RowWinograd& conv, const float* x, const float* dy, bool starts,
                        float* scratch, float* points);
// Gives the partial sums of conv.h.
void FinishWeightGradient(const RowWinograd& conv, const float* points, float* partial_sums);

}  // namespace ddp::engine::cpu
