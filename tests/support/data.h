#pragma once

#include "ddp/v1/job_spec.pb.h"
#include "tests/support/helpers.h"
#include "worker/engine/data/dataset.h"

namespace ddp::engine {

// For a model that takes any sample, flattened.
inline absl::StatusOr<Dataset> LoadInputs(const std::string& path, const v1::DataSpec& spec = {},
                                          bool labelled = false) {
  v1::DataFiles files;
  files.add_inputs(path);
  return Dataset::Load(files, "data", {spec, {"x"}, labelled}, {{"x", {-1}}}, false);
}

inline std::vector<float> ValuesOf(const Dataset& data, size_t field) {
  const Array& array = data.fields()[field].array;
  std::vector<float> values(Volume(array.shape));
  for (int64_t row = 0; row < array.rows(); ++row)
    array.ReadRow(row, &values[row * array.row_size()]);
  return values;
}

}  // namespace ddp::engine
