#pragma once

#include "worker/engine/backend/cpu/kernels/patches.h"
#include "worker/engine/backend/cpu/program_builder.h"

namespace ddp::engine::cpu {

// How a channels-last convolution goes through a micro-batch, so that a turn's tensors stay in
// cache: a few small images at a time, or a band of a large one's rows. The BatchNorms on either
// side join its loop, and work on the same band.
struct ConvTurns {
  ConvTurns(int64_t samples, const Window& whole, bool may_band);

  // For a turn's samples.
  Window window;
  // The forward pass reads `inputs` and writes `outputs`. The input's gradient reads
  // `output_gradients`, whose bands include the outputs', and writes `input_gradients`.
  Turns inputs, outputs, output_gradients, input_gradients;
  // By band.
  std::vector<Window> forward, backward;
};

}  // namespace ddp::engine::cpu
