#include "worker/engine/data/image_transform.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <utility>

#include "common/base/require.h"
#include "common/base/sampler.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp::engine {
namespace {

using FourFloats = float __attribute__((vector_size(16)));

// Output position j is the sum of weights[j * width + k] * input[firsts[j] + k].
struct Filter {
  // For `count` positions from `offset` on, of an axis that is stretched from `in` to `out`.
  Filter(int64_t in, int64_t out, int64_t offset, int64_t count, bool nearest) : firsts(count) {
    const double scale = static_cast<double>(in) / static_cast<double>(out);
    const double reach = std::max(scale, 1.0);  // A wider triangle keeps shrinking from aliasing.
    width = nearest || in == out ? 1 : std::min<int64_t>(in, std::llround(std::ceil(2 * reach)));
    weights.resize(count * width);
    for (int64_t j = std::max<int64_t>(-offset, 0); j < std::min(count, out - offset); ++j) {
      const double centre = (static_cast<double>(j + offset) + 0.5) * scale;
      firsts[j] = std::clamp<int64_t>(
          static_cast<int64_t>(width == 1 ? centre : centre - reach + 0.5), 0, in - width);
      const auto weight = [&](int64_t k) {
        return width == 1
                   ? 1
                   : std::max(
                         1 - std::abs(static_cast<double>(firsts[j] + k) + 0.5 - centre) / reach,
                         0.0);
      };
      double sum = 0;
      for (int64_t k = 0; k < width; ++k) sum += weight(k);
      for (int64_t k = 0; k < width; ++k)
        weights[j * width + k] = static_cast<float>(weight(k) / sum);
    }
  }

  Range Reach() const {
    const auto [lowest, highest] = std::minmax_element(firsts.begin(), firsts.end());
    return {*lowest, *highest + width};
  }

  std::vector<int64_t> firsts;
  std::vector<float> weights;
  int64_t width = 1;
};

void Round(std::span<float> values, Blend blend) {
  if (blend != Blend::kBytes) return;
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): bytes are never negative.
  for (float& value : values) value = static_cast<float>(static_cast<int>(value + 0.5F));
}

// Filters one row, which starts at `first_column`. A pixel's three colours share a vector of four,
// so both rows need one float to spare. A short filter gets a loop of its own length, which
// unrolls.
template <int kChannels, int kTaps = 1>
void Narrow(const Filter& across, const float* row, int64_t first_column, bool mirrored,
            float* out) {
  constexpr int kMaxUnrolled = 6;
  if constexpr (kTaps <= kMaxUnrolled) {
    if (across.width > kTaps)
      return Narrow<kChannels, kTaps + 1>(across, row, first_column, mirrored, out);
  }
  using Pixel = std::conditional_t<kChannels == 1, float, FourFloats>;
  const int64_t count = std::ssize(across.firsts);
  const int64_t taps = kTaps <= kMaxUnrolled ? kTaps : across.width;
  const int64_t* firsts = across.firsts.data();
  const float* all_weights = across.weights.data();
  for (int64_t place = 0; place < count; ++place) {
    const int64_t j = mirrored ? count - 1 - place : place;
    const float* from = row + (firsts[j] - first_column) * kChannels;
    const float* weights = all_weights + j * taps;
    Pixel sum = {};
    for (int64_t k = 0; k < taps; ++k) {
      Pixel pixel;
      std::memcpy(&pixel, from + k * kChannels, sizeof pixel);
      sum += weights[k] * pixel;
    }
    std::memcpy(out + place * kChannels, &sum, sizeof sum);
  }
}

}  // namespace

Extent ExtentOf(const Frame& frame, Size picture) {
  return {Filter(picture.height, frame.resized.height, frame.top, frame.size.height, false).Reach(),
          Filter(picture.width, frame.resized.width, frame.left, frame.size.width, false).Reach()};
}

bool ImageTransform::IsAskedFor(const v1::DataSpec& spec) {
  return !spec.resize().empty() || !spec.crop().empty() || spec.augment().random_crop() ||
         spec.augment().flip();
}

ImageTransform::ImageTransform(const v1::DataSpec& spec, Size stored, Size wanted)
    : resize_(spec.resize().begin(), spec.resize().end()),
      random_crop_(spec.augment().random_crop()),
      padding_(spec.augment().padding()),
      flip_(spec.augment().flip()) {
  if (!spec.crop().empty()) {
    size_ = {spec.crop(0), *spec.crop().rbegin()};
  } else if (resize_.size() == 2 || stored.height > 0) {
    size_ = Resized(stored);
  } else {
    size_ = wanted.height > 0 && wanted.width > 0 ? wanted
            : resize_.empty()                     ? Size()
                                                  : Size{resize_[0], resize_[0]};
    Require(size_.height > 0,
            "the model does not fix its images' size. Give data.resize or data.crop.");
    if (resize_.empty()) resize_ = {size_.height, size_.width};
  }
}

Size ImageTransform::Resized(Size picture) const {
  if (resize_.size() != 1) return resize_.empty() ? picture : Size{resize_[0], resize_[1]};
  const int64_t shorter = std::min(picture.height, picture.width);
  return {picture.height * resize_[0] / shorter, picture.width * resize_[0] / shorter};
}

Frame ImageTransform::Choose(Size picture, std::optional<uint64_t> key) const {
  Frame frame = {Resized(picture), size_};
  const auto place = [&](int64_t slack, uint64_t draw) -> int64_t {
    const int64_t room = slack + 2 * padding_;
    if (key && random_crop_ && room >= 0)
      return static_cast<int64_t>(MixWords(*key, draw) % (room + 1)) - padding_;
    return slack < 0 ? slack / 2 : std::llrint(static_cast<double>(slack) / 2);
  };
  frame.top = place(frame.resized.height - size_.height, 0);
  frame.left = place(frame.resized.width - size_.width, 1);
  frame.mirrored = key && flip_ && MixWords(*key, 2) % 2 == 1;
  return frame;
}

template <typename T, int kChannels>
void Cut(const Pixels<T, kChannels>& picture, const Frame& frame, Blend blend, int64_t planes,
         float* out) {
  const auto [height, width] = frame.size;
  const bool nearest = blend == Blend::kNone;
  const Filter down(picture.size.height, frame.resized.height, frame.top, height, nearest);
  const Filter across(picture.size.width, frame.resized.width, frame.left, width, nearest);
  const Range columns = across.Reach();
  const int64_t pitch = width * kChannels;
  std::vector<float> stored(columns.size() * kChannels + 1);
  std::vector<float> narrowed(down.width * (pitch + 1));  // The latest rows, in a ring.
  std::vector<int64_t> held(down.width, -1);
  std::vector<float> blended(pitch);
  for (int64_t i = 0; i < height; ++i) {
    std::fill(blended.begin(), blended.end(), 0.0F);
    for (int64_t k = 0; k < down.width; ++k) {
      const int64_t row = down.firsts[i] + k;
      float* line = &narrowed[row % down.width * (pitch + 1)];
      if (std::exchange(held[row % down.width], row) != row) {
        std::copy_n(picture.values + (row * picture.size.width + columns.first) * kChannels,
                    columns.size() * kChannels, stored.data());
        Narrow<kChannels>(across, stored.data(), columns.first, frame.mirrored, line);
        Round({line, static_cast<size_t>(pitch)}, blend);
      }
      const float weight = down.weights[i * down.width + k];
      for (int64_t j = 0; j < pitch; ++j) blended[j] += weight * line[j];
    }
    Round(blended, blend);
    for (int64_t plane = 0; plane < planes; ++plane) {
      float* to = out + (plane * height + i) * width;
      for (int64_t j = 0; j < width; ++j) to[j] = blended[j * kChannels + plane];
    }
  }
}

template void Cut(const Pixels<uint8_t, 3>&, const Frame&, Blend, int64_t, float*);
template void Cut(const Pixels<float, 1>&, const Frame&, Blend, int64_t, float*);

}  // namespace ddp::engine
