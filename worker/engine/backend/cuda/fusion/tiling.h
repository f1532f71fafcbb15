#pragma once

#include "worker/engine/backend/cuda/fusion/fusion.h"

namespace ddp::engine::cuda {

// How a fusion's matrix is dealt out to threads. The order of a row's additions follows from the
// number of columns alone, and that of a column's from the matrix's shape.
struct Tiling {
  static Tiling For(const Fusion& fusion);
  // How many partial sums each column of such a matrix gets.
  static int64_t SlicesOf(int64_t rows, int64_t columns);
  // Whether one kernel can sum both the rows and the columns.
  static bool SumsBothWays(int64_t columns);

  int64_t threads() const { return across * down; }
  int64_t blocks() const { return tiles * slices; }

  int64_t rows = 1, columns = 1;
  int64_t lanes = 1;              // Neighbouring elements of one thread.
  int64_t across = 1, down = 1;   // A block's threads.
  int64_t tiles = 1, slices = 1;  // Blocks across and down.
  int64_t trips = 1, turns = 1;   // A thread's steps across and down.
};

}  // namespace ddp::engine::cuda
