// Dataset::Load: fits what the files hold to what the model takes.

#include <cmath>

#include "common/base/digest.h"
#include "common/base/text.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/data/image_folder.h"
#include "worker/engine/data/source_memo.h"
#include "worker/engine/data/spill.h"
#include "worker/engine/graph/integer_function.h"

namespace ddp::engine {
namespace {

// [1, 28, 28] or [784] for [28, 28]. Open sizes come from the data.
std::optional<Shape> Fitted(const Shape& stored, Shape shape) {
  if (shape.size() == 1 && shape[0] < 0) shape[0] = Volume(stored);
  for (size_t back = 1; back <= shape.size(); ++back) {
    int64_t& size = shape[shape.size() - back];
    if (size < 0) size = back <= stored.size() ? stored[stored.size() - back] : 1;
  }
  const bool flattens = shape.size() == 1 || stored.size() == 1;
  if (flattens ? Volume(shape) == Volume(stored) : WithoutOnes(shape) == WithoutOnes(stored))
    return shape;
  return std::nullopt;
}

// Image libraries keep [height, width, channels].
void PutChannelsFirst(Array& array, const Shape& wanted) {
  if (array.shape.size() != 4 || wanted.size() != 3 || array.shape[1] == wanted[0] ||
      array.shape[3] != wanted[0])
    return;
  array.MoveLastAxisForward();
}

// A size below 0 is open.
bool HasChannelsLast(const Shape& shape) {
  return shape.size() == 3 && (shape[2] == 1 || shape[2] == 3 || shape[2] == 4) &&
         (shape[0] < 0 || (shape[0] > shape[2] && shape[0] != 3)) &&
         (shape[1] < 0 || shape[1] > shape[2]);
}

// Bytes that are all 0 or 1 are a mask, and scaling would wipe that out.
bool IsMask(const Array& array) {
  std::vector<float> values(array.row_size());
  for (int64_t row = 0; row < array.rows(); ++row) {
    array.ReadRow(row, values.data());
    if (std::ranges::max(values) > 1) return false;
  }
  return true;
}

// Single numbers are cheap to convert once, and then need no loader at every step.
Pages AsPlainFloats(const Array& array) {
  Spill floats;
  for (int64_t row = 0; row < array.rows(); ++row) {
    float value = 0;
    array.ReadRow(row, &value);
    floats.Append(std::span(&value, 1));
  }
  return floats.Finish();
}

Array OnesLike(Array array) {
  static constexpr std::byte kOne{1};
  array.start = &kOne;
  array.shards = nullptr;
  array.type = kByteType;
  array.strides.assign(array.shape.size(), 0);
  return array;
}

std::vector<float> PerChannel(const google::protobuf::RepeatedField<double>& given,
                              absl::string_view key, float fallback, int64_t channels) {
  if (given.size() <= 1)
    return std::vector<float>(channels, given.empty() ? fallback : static_cast<float>(given[0]));
  Require(given.size() == channels, key, " has ", given.size(),
          " values, but the model's input has ", Count(channels, "channel"),
          ". Give one value, or one a channel.");
  return {given.begin(), given.end()};
}

}  // namespace

class DatasetFitter {
 public:
  DatasetFitter(const std::string& key, const Request& request, Source source, Memo memo)
      : key_(key),
        request_(request),
        spec_(request.spec),
        source_(data_.source_ = std::move(source)) {
    data_.memo_ = std::move(memo);
  }

  Dataset Run(const std::vector<Slot>& slots, bool model_takes_labels) {
    for (const Slot& slot : slots)
      data_.memo_ = data_.memo_.With(
          absl::StrCat(FormatShape(slot.shape), slot.is_float, model_takes_labels));
    CheckCounts();
    const size_t provided = source_.inputs.size() + (source_.images ? 1 : 0);
    Require(provided <= slots.size(), key_, ".inputs has ", provided,
            " entries, but the model has ", Count(std::ssize(slots), "input"),
            ". Give one for each.");
    for (size_t i = 0; i < slots.size(); ++i) {
      const Slot& slot = slots[i];
      if (i == 0 && source_.images) {
        AddImages(slot);
      } else if (i < provided) {
        AddInput(source_.inputs[i], slot, false);
      } else if (spec_.has_tokens() && slot.name == "attention_mask") {
        AddInput(OnesLike(source_.inputs[0]), slot, false);
      } else {
        Require(model_takes_labels && source_.labels && i + 1 == slots.size(), key_,
                ".inputs has nothing for the model's input ", Quoted(slot.name),
                ". List a file for each input, or give an NPZ file with arrays of their names.");
        AddInput(*source_.labels, slot, true);
      }
    }
    if (request_.labelled && !model_takes_labels) {
      Require(source_.labels.has_value(), key_, ".labels is missing. Give the path of the labels.");
      Field& field = Add(".labels", *source_.labels);
      FollowFirstInput(field);
    }
    Finish(slots);
    if (spec_.has_tokens())
      data_.overlap_ = (spec_.tokens().context() - 1) / spec_.tokens().stride();
    return std::move(data_);
  }

 private:
  void CheckCounts() {
    const int64_t count = source_.images ? source_.images->size() : source_.inputs[0].rows();
    const std::string& name = source_.images ? key_ : source_.inputs[0].name;
    Require(count <= kMaxSamples, key_, ": ", name, " has ", Count(count, "sample"),
            "; the limit is ", WithCommas(kMaxSamples), ".");
    const auto check = [&](const Array& other, const char* noun) {
      Require(other.rows() == count, key_, ": ", name, " has ", Count(count, "sample"), ", but ",
              other.name, " has ", Count(other.rows(), noun), ". Give files that belong together.");
    };
    for (const Array& input : source_.inputs) check(input, "sample");
    if (source_.labels) check(*source_.labels, "label");
    data_.size_ = data_.stored_rows_ = count;
  }

  Field& Add(const char* role, const Array& array) {
    Field& field = data_.fields_.emplace_back();
    field.name = absl::StrCat(key_, role, ": ", array.name);
    field.array = array;
    field.shape = array.row_shape();
    field.column.size = array.row_size();
    field.column.is_bytes = field.array.type == kByteType;
    return field;
  }

  void Frame(Field& field, int64_t planes, Size picture, Blend blend) const {
    const Size size = data_.transform_.size();
    field.planes = planes;
    field.picture = picture;
    field.blend = blend;
    field.column.size = planes * size.height * size.width;
    Require(field.column.size <= kLargestSample, field.name, ": a sample would have more than ",
            WithCommas(kLargestSample), " values. Resize or crop it.");
    if (field.shape.size() < 2) field.shape = {planes, 0, 0};
    field.shape[field.shape.size() - 2] = size.height;
    field.shape.back() = size.width;
    if (field.channels_last) field.shape = {size.height, size.width, planes};
  }

  static Size SizeOf(const Shape& shape, bool channels_last) {
    if (channels_last && shape.size() == 3) return {shape[0], shape[1]};
    return shape.size() < 2 ? Size{-1, -1} : Size{shape[shape.size() - 2], shape.back()};
  }

  // A mask or a target image must be cut and flipped along with its input.
  void FollowFirstInput(Field& field) const {
    const Field& first = data_.fields_[0];
    if (first.planes == 0) return;
    for (const bool channels_last : {first.channels_last, !first.channels_last}) {
      if (SizeOf(field.shape, channels_last) != first.picture) continue;
      field.channels_last = channels_last && field.shape.size() == 3;
      return Frame(field, Volume(field.shape) / first.picture.height / first.picture.width,
                   first.picture,
                   field.column.full_scale > 1    ? Blend::kBytes
                   : field.array.type.kind == 'f' ? Blend::kFloats
                                                  : Blend::kNone);
    }
  }

  void AddImages(const Slot& slot) {
    Field& field = data_.fields_.emplace_back();
    field.name = absl::StrCat(key_, ".inputs: ", source_.images->Path(0));
    field.channels_last = HasChannelsLast(slot.shape);
    if (slot.is_float) field.column.full_scale = 255;
    const int64_t channels = slot.shape.size() == 2                        ? 1
                             : field.channels_last                         ? slot.shape[2]
                             : slot.shape.size() == 3 && slot.shape[0] > 0 ? slot.shape[0]
                                                                           : 3;
    Require(channels == 1 || channels == 3, field.name,
            ": images have 1 or 3 channels, but the model takes ", FormatShape(slot.shape),
            ". Export it with an example of [batch, 3, height, width].");
    data_.transform_ = Inside(key_, [&] {
      return ImageTransform(spec_, {-1, -1}, SizeOf(slot.shape, field.channels_last));
    });
    Frame(field, channels, {}, Blend::kBytes);
    Fit(field, slot);
    Normalize(field, slot);
  }

  void AddInput(Array array, const Slot& slot, bool is_labels) {
    PutChannelsFirst(array, slot.shape);
    const bool first = data_.fields_.empty();
    Field& field = Add(is_labels ? ".labels" : ".inputs", array);
    if (slot.is_float && field.column.is_bytes && !is_labels &&
        (first || data_.memo_.With("mask " + array.name)
                      .RecallText([&] { return IsMask(array) ? "mask" : ""; })
                      .empty()))
      field.column.full_scale = 255;
    if (first && ImageTransform::IsAskedFor(spec_)) {
      if (field.shape.size() < 2) field.shape = Fitted(field.shape, slot.shape).value_or(Shape());
      Require(field.shape.size() >= 2, field.name, " has samples of the shape ",
              FormatShape(array.row_shape()),
              ", which are no images. Remove data.resize, data.crop and data.augment.");
      field.channels_last = HasChannelsLast(field.shape);
      const Size picture = SizeOf(field.shape, field.channels_last);
      data_.transform_ = ImageTransform(spec_, picture, SizeOf(slot.shape, field.channels_last));
      Frame(field, Volume(field.shape) / picture.height / picture.width, picture,
            field.column.is_bytes ? Blend::kBytes : Blend::kFloats);
    } else if (!first) {
      FollowFirstInput(field);
    }
    Fit(field, slot);
    // A second image, as of a pair, is treated like the first.
    if (first || (field.column.full_scale > 1 && field.shape == data_.fields_[0].shape))
      Normalize(field, slot);
  }

  void Fit(Field& field, const Slot& slot) const {
    const std::optional<Shape> fitted = Fitted(field.shape, slot.shape);
    const bool swapped =
        !fitted && source_.labels && Fitted(source_.labels->row_shape(), slot.shape);
    const std::vector<std::string>& columns = source_.schema.columns;
    Require(fitted.has_value(), field.name, ": its samples have the shape ",
            FormatShape(field.shape), ", but the model's input ", Quoted(slot.name), " takes ",
            FormatShape(slot.shape), ". ",
            swapped ? "Inputs and labels look swapped: exchange them."
            : field.shape.empty() && !slot.is_float
                ? "For one run of tokens, set data.tokens."
                : "Export the model with an example of the data's shape.",
            columns.empty() ? "" : " The input columns are " + Listed(columns) + ".");
    field.shape = *fitted;
  }

  void Normalize(Field& field, const Slot& slot) const {
    const v1::Normalization& normalize = spec_.normalize();
    const int values = std::max(normalize.mean_size(), normalize.std_size());
    Require(slot.is_float || values == 0, "data.normalize is given, but the model's input ",
            Quoted(slot.name), " takes whole numbers. Remove it.");
    const Shape& shape = field.shape;
    const bool by_channel = values > 1 && !shape.empty();
    const bool last =
        by_channel && (field.channels_last || (values == shape.back() && values != shape[0]));
    const int64_t channels = !by_channel        ? 1
                             : !last            ? shape[0]
                             : field.planes > 0 ? field.planes
                                                : values;
    field.column.mean = PerChannel(normalize.mean(), "data.normalize.mean", 0, channels);
    field.column.deviation = PerChannel(normalize.std(), "data.normalize.std", 1, channels);
    // A column's runs are then single values.
    for (std::vector<float>* numbers : {&field.column.mean, &field.column.deviation}) {
      while (last && std::ssize(*numbers) < field.column.size)
        numbers->push_back((*numbers)[numbers->size() - channels]);
    }
  }

  // Reads every value once.
  static void Survey(Field& field, bool takes_integers, Digest& digest) {
    const Array& array = field.array;
    digest.Add(FormatShape(array.shape)).Add(absl::StrCat(field.column.full_scale));
    if (array.type == kByteType && array.IsPlain()) {
      digest.Add({array.start, static_cast<size_t>(Volume(array.shape))});
      return;
    }
    std::vector<float> values(array.row_size());
    Shape integers(takes_integers ? values.size() : 0);
    for (int64_t row = 0; row < array.rows(); ++row) {
      array.ReadRow(row, values.data());
      if (!std::ranges::all_of(values, [](float x) { return std::isfinite(x); }))
        Refuse(field.name, ": sample ", row,
               " holds what is not a finite number. Repair the data.");
      digest.Add(std::as_bytes(std::span(values)));
      if (!takes_integers) continue;
      if (array.type.kind == 'f' &&
          !std::ranges::all_of(values, [](float x) { return x == std::floor(x); }))
        Refuse(field.name, ": sample ", row,
               " holds a fraction, but the model takes integers. Check the data.");
      if (std::ranges::all_of(values, [](float x) { return std::abs(x) < 0x1p24F; })) continue;
      array.ReadRow(row, integers.data());
      digest.Add(std::as_bytes(std::span(integers)));
      field.has_parts = field.planes == 0;
    }
  }

  // A character for each field, which says whether it has parts, and then the digest.
  std::string SurveyAll(const std::vector<Slot>& slots) {
    Digest digest;
    std::string findings;
    if (source_.images) digest.Add(source_.images->digest());
    for (size_t i = 0; i < data_.fields_.size(); ++i) {
      Field& field = data_.fields_[i];
      if (!field.array.shape.empty()) Survey(field, i < slots.size() && !slots[i].is_float, digest);
      findings += field.has_parts ? 'p' : '-';
    }
    return findings + digest.Hex();
  }

  void Finish(const std::vector<Slot>& slots) {
    const std::string findings =
        data_.memo_.With("survey").RecallText([&] { return SurveyAll(slots); });
    data_.digest_ = findings.substr(data_.fields_.size());
    for (size_t i = 0; i < data_.fields_.size(); ++i) {
      Field& field = data_.fields_[i];
      const Array& array = field.array;
      field.has_parts = findings[i] == 'p';
      if (field.has_parts) {
        field.column.size *= kIntegerParts;
      } else if (!array.shape.empty() && array.row_size() == 1 && !array.IsPlain()) {
        const Pages floats = data_.memo_.With(absl::StrCat("floats ", i))
                                 .Recall([&] { return std::vector{AsPlainFloats(array)}; })
                                 .at(0);
        field.array = Array::Within(array.name, floats, 0, kFloatType, array.shape);
        field.column.is_bytes = false;
      }
    }
  }

  const std::string& key_;
  const Request& request_;
  const v1::DataSpec& spec_;
  Dataset data_;
  const Source& source_;
};

absl::StatusOr<Dataset> Dataset::Load(const v1::DataFiles& files, const std::string& key,
                                      const Request& request, const std::vector<Slot>& slots,
                                      bool model_takes_labels) {
  return Catching([&] {
    return DatasetFitter(key, request, ReadSource(files, key, request), MemoFor(files, request))
        .Run(slots, model_takes_labels);
  });
}

}  // namespace ddp::engine
