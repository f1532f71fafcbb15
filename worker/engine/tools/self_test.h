#pragma once

#include <ostream>

#include "worker/engine/backend/device.h"

namespace ddp::engine {

// Trains small networks of odd shapes, which between them use every operator, for two steps on
// `device` and on the CPU, in every precision. Prints a line for each, and fails at the first
// that disagrees or that does not repeat bit for bit.
absl::Status SelfTest(Device& device, std::ostream& report);

}  // namespace ddp::engine
