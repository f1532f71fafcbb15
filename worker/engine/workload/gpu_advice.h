#pragma once

#include <string>
#include <vector>

#include "worker/engine/graph/graph.h"

namespace ddp::engine {

struct StepSize {
  Precision precision = Precision::kFp32;
  int64_t global_batch = 0;
  int64_t micro_batch = 0;
  int64_t weights = 0;
  double uses_per_weight = 0;  // Multiply-adds in one sample's forward pass.
};

// Which of a job's settings leave much of a GPU unused. They define the math, so only the user may
// change them.
std::vector<std::string> GpuAdvice(const StepSize& step);

}  // namespace ddp::engine
