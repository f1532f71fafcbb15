#pragma once

#include <string>
#include <vector>

#include "common/digest.h"
#include "common/pages.h"
#include "common/shape.h"

namespace ddp {

namespace v1 {
class DataFiles;
class Normalization;
}  // namespace v1

// Labelled samples of one shape, in memory as they were stored.
struct Dataset {
  // Errors begin with `key`, the files' place in the job: "data.train".
  static absl::StatusOr<Dataset> Load(const v1::DataFiles& files, const std::string& key);

  int64_t size() const { return static_cast<int64_t>(labels.size()); }
  int64_t sample_bytes() const { return Volume(sample_shape) * (is_bytes ? 1 : 4); }

  absl::Status CheckLabels(int64_t classes) const;

  // Sets `mean` and `deviation` for a model whose input has `channels` channels.
  absl::Status Normalize(const v1::Normalization& normalization, int64_t channels);

  void AddTo(Digest& digest) const;

  std::string inputs_name;  // "data.train.inputs: /path", for messages.
  std::string labels_name;
  Shape sample_shape;
  bool is_bytes = true;  // Otherwise floats.
  Pages inputs;
  std::vector<int32_t> labels;
  // A sample is mean.size() equal runs of values. The model gets (value - mean) / deviation,
  // where a byte's value is byte / 255.
  std::vector<float> mean = {0};
  std::vector<float> deviation = {1};
};

}  // namespace ddp
