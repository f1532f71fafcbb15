#pragma once

#include "worker/engine/backend/cpu/kernels/gemm.h"

// Winograd's F(4x4, 3x3) on channels-last data. A tile of 16 outputs takes 36 multiplications for
// each pair of channels in place of 144: input and weights are transformed to 36 points, each point
// is one matrix product, and the results are transformed back.
namespace ddp::engine::cpu {

// Whether the method applies, and repays its transforms.
bool SuitsWinograd(const Window& window);

// The size of `points`, which holds the weights or their gradient in transformed form.
int64_t WinogradWeightFloats(const Window& window);
int64_t WinogradScratchFloats(const Window& window);

// The convolution from the output's gradient to the input's.
Window Reversed(Window window);

// With `reversed`, the weights are those of the window that this one reverses.
void WeightsToPoints(const Window& window, bool reversed, const float* weights, float* points);
void MultiplyWinograd(const Window& window, const float* x, const float* points, Ending ending,
                      float* scratch, float* y);

// The weights' gradient, on top of what `points` holds if `adds`.
void CorrelateWinograd(const Window& window, const float* x, const float* dy, bool adds,
                       float* scratch, float* points);
void PointsToGradient(const Window& window, const float* points, Siblings siblings, float* dw);

}  // namespace ddp::engine::cpu
