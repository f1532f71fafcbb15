#pragma once

#include "worker/graph/graph.h"

// Max pooling with the channels last. `choice` is as in pool.h.
namespace ddp::cpu {

void WideMaxPool(const Window& window, const float* x, bool relu, float* y, float* choice);
void WideMaxPoolGradient(const Window& window, const float* dy, const float* choice, float* dx);

}  // namespace ddp::cpu
