#include "worker/data/dataset.h"

#include <cmath>

#include "common/text.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/data/idx.h"

namespace ddp {
namespace {

constexpr float kLargestLabel = 1 << 24;

bool IsOneNumberASample(const IdxArray& array) { return Volume(array.shape) == array.shape[0]; }

template <typename Values>
absl::StatusOr<std::vector<float>> PerChannel(const Values& given, absl::string_view key,
                                              float fallback, int64_t channels) {
  if (given.size() <= 1) {
    return std::vector<float>(channels, given.empty() ? fallback : static_cast<float>(given[0]));
  }
  if (given.size() != channels) {
    return BadInput(key, " has ", given.size(), " values, but the model's input has ",
                    Count(channels, "channel"), ". Give one value, or one a channel.");
  }
  return std::vector<float>(given.begin(), given.end());
}

}  // namespace

absl::StatusOr<Dataset> Dataset::Load(const v1::DataFiles& files, const std::string& key) {
  DDP_ASSIGN_OR_RETURN(IdxArray inputs, Within(key + ".inputs", ReadIdx(files.inputs())));
  DDP_ASSIGN_OR_RETURN(const IdxArray labels, Within(key + ".labels", ReadIdx(files.labels())));
  Dataset data;
  data.inputs_name = absl::StrCat(key, ".inputs: ", files.inputs());
  data.labels_name = absl::StrCat(key, ".labels: ", files.labels());

  if (!IsOneNumberASample(labels)) {
    return BadInput(data.labels_name, " has the shape ", FormatShape(labels.shape),
                    ", not one label a sample. ",
                    IsOneNumberASample(inputs) ? "Inputs and labels look swapped: exchange them."
                                               : "Give the file of labels.");
  }
  if (inputs.shape.size() == 1) {
    return BadInput(data.inputs_name, " holds one number a sample, as labels do. ",
                    "Give the file of samples.");
  }
  if (inputs.shape[0] != labels.shape[0]) {
    return BadInput(key, ": ", files.inputs(), " has ", Count(inputs.shape[0], "sample"), ", but ",
                    files.labels(), " has ", Count(labels.shape[0], "label"),
                    ". Give files that belong together.");
  }

  data.sample_shape.assign(inputs.shape.begin() + 1, inputs.shape.end());
  data.is_bytes = inputs.is_bytes;
  data.inputs = std::move(inputs.elements);
  data.labels.resize(labels.shape[0]);
  for (int64_t i = 0; i < data.size(); ++i) {
    const float label = labels.At(i);
    if (label != std::floor(label) || std::abs(label) >= kLargestLabel) {
      return BadInput(data.labels_name, ": sample ", i, " has the label ", label,
                      ". Labels must be class numbers, counted from 0.");
    }
    data.labels[i] = static_cast<int32_t>(label);
  }
  return data;
}

absl::Status Dataset::CheckLabels(int64_t classes) const {
  for (int64_t i = 0; i < size(); ++i) {
    if (labels[i] < 0 || labels[i] >= classes) {
      return BadInput(labels_name, ": sample ", i, " has the label ", labels[i],
                      ", but the model has ", Count(classes, "class"), ". Use labels from 0 to ",
                      classes - 1, ", or widen the model's last layer.");
    }
  }
  return absl::OkStatus();
}

absl::Status Dataset::Normalize(const v1::Normalization& normalization, int64_t channels) {
  if (normalization.mean_size() <= 1 && normalization.std_size() <= 1) channels = 1;
  DDP_ASSIGN_OR_RETURN(mean, PerChannel(normalization.mean(), "data.normalize.mean", 0, channels));
  DDP_ASSIGN_OR_RETURN(deviation,
                       PerChannel(normalization.std(), "data.normalize.std", 1, channels));
  return absl::OkStatus();
}

void Dataset::AddTo(Digest& digest) const {
  digest.Add(FormatShape(sample_shape)).Add(inputs.bytes()).Add(std::as_bytes(std::span(labels)));
}

}  // namespace ddp
