#pragma once

#include <vector>

#include "worker/engine/backend/cpu/kernels/elements.h"
#include "worker/engine/graph/graph.h"

namespace ddp::engine::cpu {

// A formula, interpreted on blocks of elements small enough to stay in the first-level cache.
struct MapPlan {
  MapPlan(FusedExpr steps, const std::vector<Strided>& inputs);

  FusedExpr expr;
  std::vector<int> registers;
  std::vector<Strided> views;
};

// `buffers` are the inputs, then the outputs. The outputs hold only `elements`.
void RunMap(const MapPlan& plan, Range elements, RandomKey key, const Elements* buffers);

}  // namespace ddp::engine::cpu
