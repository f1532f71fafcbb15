#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/range.h"
#include "worker/engine/data/image_transform.h"
#include "worker/engine/data/memo.h"
#include "worker/engine/data/source.h"
#include "worker/engine/data/table.h"

namespace ddp::engine {

// What a model takes for one sample.
struct Slot {
  std::string name;
  Shape shape;  // -1 where a size is open.
  bool is_float = true;
};

// One tensor of each sample.
struct Field {
  std::string name;  // "data.train.inputs: /path", for messages.
  Array array;       // Unless it is the images.
  Shape shape;       // As the model gets it.
  Column column;     // Without its data.
  // If the field is resized, cropped and flipped: its channels and size as stored.
  int64_t planes = 0;
  Size picture;
  Blend blend = Blend::kFloats;
  bool channels_last = false;  // Both as stored and as the model gets it.
  // Set if floats cannot hold its integers. The column then has each one's kIntegerParts.
  bool has_parts = false;
};

// Samples in their files, fitted to a model: a field for each of its inputs, then the labels, if
// it does not take those itself. It is cheap to copy, and any thread may read it.
class Dataset {
 public:
  // Errors begin with `key`, the files' place in the job, such as "data.train".
  static absl::StatusOr<Dataset> Load(const v1::DataFiles& files, const std::string& key,
                                      const Request& request, const std::vector<Slot>& slots,
                                      bool model_takes_labels);

  int64_t size() const { return size_; }
  const std::vector<Field>& fields() const { return fields_; }
  const Source& source() const { return source_; }
  // Of the values, whatever their files are called.
  const std::string& digest() const { return digest_; }
  // An image's path, or the sample's number.
  std::string NameOf(int64_t sample) const;

  // Refuses a value of the field that is outside [0, end), or no whole number, unless it is
  // `spare`.
  absl::Status CheckIndices(size_t field, int64_t end, std::optional<float> spare,
                            absl::string_view what, absl::string_view advice) const;
  absl::Status CheckProbabilities(size_t field) const;

  // Moves a share of the samples, at most half, into the result. The choice depends on the count
  // alone. Tokens give their last windows; other data one sample from each stretch of the file.
  absl::StatusOr<Dataset> HoldBack(double share);

  // Whether the stored rows are what the model gets, apart from normalization.
  bool IsPlain() const;
  int64_t RowOf(int64_t sample) const;
  int64_t stored_rows() const { return stored_rows_; }
  // Writes each field as its column has it. `key` decides the augmentation, if there is to be any.
  absl::Status Read(int64_t sample, std::optional<uint64_t> key,
                    std::span<std::byte* const> rows) const;

 private:
  friend class DatasetFitter;

  template <typename Check>
  absl::Status CheckValues(size_t field, const std::string& name, const Check& check) const;

  Source source_;
  Memo memo_;
  std::vector<Field> fields_;
  ImageTransform transform_;
  std::string digest_;
  int64_t stored_rows_ = 0;
  int64_t size_ = 0;
  int64_t overlap_ = -1;  // For tokens: how many later windows share tokens with one.
  // After HoldBack.
  int64_t first_row_ = 0;
  int64_t stretches_ = 0;
  bool is_held_back_ = false;
};

}  // namespace ddp::engine
