#pragma once

#include "worker/engine/backend/command_list.h"

// The optimizer, on one chunk. `memory` is what the update's addresses count from, and the
// gradient is the sums over `divisor`. Every instruction set gives the same bits, so that replicas
// on unlike processors stay equal.
namespace ddp::engine::cpu {

// 0 for a running statistic.
float SumOfSquares(const float* sums, const UpdateChunk& chunk, float divisor);
void UpdateWeights(const Update& update, const UpdateChunk& chunk, const StepValues& values,
                   float divisor, float clip, void* memory);

}  // namespace ddp::engine::cpu
