#pragma once

#include <cstdint>
#include <span>

#include "worker/engine/data/table.h"
#include "worker/engine/graph/graph.h"

// Moving one group of samples into, out of and within the lanes layout.

namespace ddp::engine::cpu {

// Normalises `samples`, at most Lanes() of them, into one group.
void LoadSamples(const Column& data, std::span<const int64_t> samples, float* group);
// The same for any number of samples, into a row each.
void LoadRows(const Column& data, std::span<const int64_t> samples, float* rows);

// Between a group and `samples` rows of `size` floats. Rows written are `pitch` floats apart.
void RowsToLanes(const float* rows, int64_t samples, int64_t size, float* group);
void LanesToRows(const float* group, int64_t samples, int64_t size, int64_t pitch, float* rows);

// Between a window's input and a copy with its padding of zeros.
void Pad(const Window& window, const float* group, float* padded);
void Crop(const Window& window, const float* padded, float* group);

}  // namespace ddp::engine::cpu
