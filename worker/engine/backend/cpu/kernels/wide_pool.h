#pragma once

#include "worker/engine/graph/graph.h"

// Max pooling with the channels last. `choice` is as in pool.h.
namespace ddp::engine::cpu {

void WideMaxPool(const Window& window, const float* x, bool relu, float* y, float* choice);
void WideMaxPoolGradient(const Window& window, const float* dy, const float* choice, float* dx);

}  // namespace ddp::engine::cpu
