#pragma once

#include "worker/engine/backend/device.h"
#include "worker/engine/tools/self_test_cases.h"

namespace ddp::engine {

struct Trained {
  std::vector<float> weights;
  BatchStats stats;
};

// On seeded data.
absl::StatusOr<Trained> TrainTestCase(Device& device, const TestCase& test, Precision precision,
                                      int streams);

}  // namespace ddp::engine
