#pragma once

#include "worker/engine/backend/device.h"
#include "worker/engine/data/dataset.h"

namespace ddp::engine {

// The sums of a finished graph for one micro-batch, which is these rows. It takes over the device's
// memory. Errors are thrown as InputError.
std::vector<float> RunOnce(Device& device, const Graph& graph, std::span<const float> weights,
                           const Table& table, std::span<const int64_t> rows);
std::vector<float> RunOnce(Device& device, const Graph& graph, std::span<const float> weights,
                           const Dataset& data, const Shape& samples);

}  // namespace ddp::engine
