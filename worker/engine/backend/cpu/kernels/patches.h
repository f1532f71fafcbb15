#pragma once

#include <cstdint>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace ddp::engine::cpu {

// A matrix that is never written out: each row is a few runs of an input. So a channels-last
// convolution becomes a matrix product without a copy, and padding is never multiplied.
struct Patches {
  // Columns [column, column + length) of a row are at its source + offset. The rest are zeros.
  struct Run {
    int32_t offset;
    int32_t column;
    int32_t length;
  };
  // Rows with the same runs: the inside of an image, an edge, a corner.
  struct Region {
    std::vector<int32_t> sources;
    std::vector<int32_t> targets;  // Where each row's counterpart lies in the other tensor.
    std::vector<Run> runs;         // In the order of their columns.
  };

  static Patches OfMatrix(int64_t rows, int64_t columns, int64_t source_pitch,
                          int64_t target_pitch);
  // A row for each output pixel, with the columns [tap][one group's input channels].
  static Patches OfInput(const Window& window);
  // A row for each input pixel, with the columns [tap][one group's output channels].
  static Patches OfOutput(const Window& window);

  int64_t rows() const;

  int64_t columns = 0;
  std::vector<Region> regions;
};

}  // namespace ddp::engine::cpu
