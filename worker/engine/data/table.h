#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace ddp::engine {

// One field of many samples: row after row of bytes or floats.
struct Column {
  int64_t row_bytes() const { return size * (is_bytes ? 1 : 4); }

  const std::byte* data = nullptr;
  int64_t size = 0;  // Values in a row.
  bool is_bytes = true;
  // A row is mean.size() equal runs. The model gets (value / full_scale - mean) / deviation.
  float full_scale = 1;
  std::vector<float> mean = {0};
  std::vector<float> deviation = {1};
};

// Samples as a device reads them.
struct Table {
  int64_t rows = 0;
  bool changes = false;  // Whether a row may hold another sample at the next launch.
  std::vector<Column> columns;
};

}  // namespace ddp::engine
