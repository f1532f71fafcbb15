#include "worker/engine/data/dataset.h"

#include <cmath>

#include "common/base/sampler.h"
#include "common/base/text.h"
#include "worker/engine/data/image_folder.h"
#include "worker/engine/graph/integer_function.h"

namespace ddp::engine {
namespace {

void Deliver(const std::vector<float>& values, const Column& column, std::byte* row) {
  if (column.is_bytes) {
    std::copy(values.begin(), values.end(), reinterpret_cast<uint8_t*>(row));
  } else {
    std::copy(values.begin(), values.end(), reinterpret_cast<float*>(row));
  }
}

// Of a matrix with this many rows.
void Transpose(std::vector<float>& values, int64_t rows) {
  const std::vector<float> before = values;
  const int64_t columns = std::ssize(values) / rows;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column)
      values[column * rows + row] = before[row * columns + column];
  }
}

void DeliverParts(const Array& array, int64_t row, std::byte* to) {
  Shape integers(array.row_size());
  array.ReadRow(row, integers.data());
  for (size_t i = 0; i < integers.size(); ++i)
    SplitIntoParts(integers[i], reinterpret_cast<float*>(to) + i * kIntegerParts, kIntegerParts);
}

// Pillow's weights, in 16 bits.
void TurnGrey(Image& image) {
  for (size_t at = 0; at < image.pixels.size(); at += 3) {
    const uint8_t* rgb = &image.pixels[at];
    image.pixels[at] =
        static_cast<uint8_t>((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16);
  }
}

}  // namespace

std::string Dataset::NameOf(int64_t sample) const {
  return source_.images ? source_.images->Path(RowOf(sample)) : absl::StrCat(RowOf(sample));
}

template <typename Check>
absl::Status Dataset::CheckValues(size_t field, const std::string& name, const Check& check) const {
  const Array& array = fields_[field].array;
  if (array.shape.empty()) return absl::OkStatus();
  const auto check_all = [&] {
    std::vector<float> values(array.row_size());
    for (int64_t row = 0; row < array.rows(); ++row) {
      array.ReadRow(row, values.data());
      for (const float value : values) {
        if (const absl::Status status = check(value); !status.ok())
          Refuse(fields_[field].name, ": sample ", row, " has ", status.message());
      }
    }
    return std::vector<Pages>();
  };
  return Catching([&] { memo_.With(absl::StrCat(field, " ", name)).Recall(check_all); });
}

absl::Status Dataset::CheckIndices(size_t field, int64_t end, std::optional<float> spare,
                                   absl::string_view what, absl::string_view advice) const {
  return CheckValues(
      field,
      absl::StrCat("below ", end, " or ", spare ? absl::StrCat(static_cast<int64_t>(*spare)) : ""),
      [&](float value) {
        const bool fits =
            value >= 0 && value < static_cast<float>(end) && value == std::floor(value);
        return fits || value == spare ? absl::OkStatus()
                                      : BadInput("the ", what, " ", value, ", but ", advice);
      });
}

absl::Status Dataset::CheckProbabilities(size_t field) const {
  return CheckValues(field, "probabilities", [&](float value) {
    return value >= 0 && value <= 1
               ? absl::OkStatus()
               : BadInput("the label ", value,
                          ", but binary_cross_entropy needs labels from 0 to 1. Scale them.");
  });
}

absl::StatusOr<Dataset> Dataset::HoldBack(double share) {
  Dataset held = *this;
  held.size_ = std::min<int64_t>(std::llround(share * static_cast<double>(size_)), size_ / 2);
  const int64_t left = size_ - held.size_ - std::max<int64_t>(overlap_, 0);
  if (held.size_ == 0 || left <= 0) {
    return BadInput("data.validation_split: ", share, " of ", Count(size_, "sample"),
                    " leaves one side without any. Change it, or give data.validation.");
  }
  if (overlap_ >= 0) {
    held.first_row_ = size_ - held.size_;
  } else {
    stretches_ = held.stretches_ = held.size_;
    held.is_held_back_ = true;
  }
  size_ = left;
  return held;
}

int64_t Dataset::RowOf(int64_t sample) const {
  if (stretches_ == 0) return first_row_ + sample;
  // The first stretches are one longer than the rest, and each has lent one sample.
  const int64_t kept = stored_rows_ / stretches_ - 1;
  const int64_t longer = stored_rows_ % stretches_;
  const int64_t index = is_held_back_                  ? sample
                        : sample < longer * (kept + 1) ? sample / (kept + 1)
                                                       : (sample - longer) / kept;
  const Range stretch = EvenShare({0, stored_rows_}, stretches_, index);
  const int64_t lent = stretch.first + static_cast<int64_t>(MixWords(0, index) % stretch.size());
  if (is_held_back_) return lent;
  return sample + index < lent ? sample + index : sample + index + 1;
}

bool Dataset::IsPlain() const {
  return std::all_of(fields_.begin(), fields_.end(), [](const Field& field) {
    return field.planes == 0 && !field.has_parts && field.array.IsPlain();
  });
}

absl::Status Dataset::Read(int64_t sample, std::optional<uint64_t> key,
                           std::span<std::byte* const> rows) const {
  const int64_t row = RowOf(sample);
  const int64_t area = transform_.size().height * transform_.size().width;
  std::vector<float> stored;
  std::vector<float> framed;
  for (size_t i = 0; i < fields_.size(); ++i) {
    const Field& field = fields_[i];
    if (field.has_parts) {
      DeliverParts(field.array, row, rows[i]);
      continue;
    }
    framed.resize(field.planes * area);
    if (i == 0 && source_.images) {
      const auto needed = [&](Size size) { return ExtentOf(transform_.Choose(size, key), size); };
      DDP_ASSIGN_OR_RETURN(Image image,
                           Catching([&] { return source_.images->Read(row, needed); }));
      if (field.planes == 1) TurnGrey(image);
      const Size size = {image.height, image.width};
      Cut<uint8_t, 3>({image.pixels.data(), size}, transform_.Choose(size, key), Blend::kBytes,
                      field.planes, framed.data());
    } else {
      stored.resize(field.array.row_size());
      field.array.ReadRow(row, stored.data());
      if (field.channels_last) Transpose(stored, field.picture.height * field.picture.width);
      for (int64_t c = 0; c < field.planes; ++c) {
        Cut<float, 1>({&stored[c * field.picture.height * field.picture.width], field.picture},
                      transform_.Choose(field.picture, key), field.blend, 1, &framed[c * area]);
      }
    }
    if (field.channels_last) Transpose(framed, field.planes);
    Deliver(field.planes > 0 ? framed : stored, field.column, rows[i]);
  }
  return absl::OkStatus();
}

}  // namespace ddp::engine
