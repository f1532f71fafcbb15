#include "worker/data/framing.h"

#include <algorithm>
#include <cmath>

#include "common/require.h"
#include "common/sampler.h"
#include "ddp/v1/job_spec.pb.h"

namespace ddp {
namespace {

// Output position j is the sum of weights[j * width + k] * input[firsts[j] + k].
struct Filter {
  // For `count` positions from `offset` on, of an axis that is stretched from `in` to `out`.
  Filter(int64_t in, int64_t out, int64_t offset, int64_t count, bool nearest) : firsts(count) {
    const double scale = static_cast<double>(in) / static_cast<double>(out);
    const double reach = std::max(scale, 1.0);  // A wider triangle keeps shrinking from aliasing.
    width =
        nearest || in == out ? 1 : std::min<int64_t>(in, std::llround(std::ceil(2 * reach)) + 1);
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

  std::vector<int64_t> firsts;
  std::vector<float> weights;
  int64_t width = 1;
};

float Rounded(float value, Blend blend) {
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): bytes are never negative.
  return blend == Blend::kBytes ? static_cast<float>(static_cast<int>(value + 0.5F)) : value;
}

}  // namespace

bool Framing::IsAskedFor(const v1::DataSpec& spec) {
  return !spec.resize().empty() || !spec.crop().empty() || spec.augment().random_crop() ||
         spec.augment().flip();
}

Framing::Framing(const v1::DataSpec& spec, Size stored, Size wanted)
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

Size Framing::Resized(Size picture) const {
  if (resize_.size() != 1) return resize_.empty() ? picture : Size{resize_[0], resize_[1]};
  const int64_t shorter = std::min(picture.height, picture.width);
  return {picture.height * resize_[0] / shorter, picture.width * resize_[0] / shorter};
}

Frame Framing::Choose(Size picture, std::optional<uint64_t> key) const {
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

template <typename T>
void Cut(const Plane<T>& plane, const Frame& frame, Blend blend, float* out) {
  const auto [height, width] = frame.size;
  const Filter down(plane.size.height, frame.resized.height, frame.top, height,
                    blend == Blend::kNone);
  const Filter across(plane.size.width, frame.resized.width, frame.left, width,
                      blend == Blend::kNone);
  const auto [lowest, highest] = std::minmax_element(down.firsts.begin(), down.firsts.end());
  std::vector<float> narrowed((*highest + down.width - *lowest) * width);
  for (int64_t row = *lowest; row < *highest + down.width; ++row) {
    for (int64_t j = 0; j < width; ++j) {
      const T* pixel =
          plane.pixels + (row * plane.size.width + across.firsts[j]) * plane.pixel_stride;
      float sum = 0;
      for (int64_t k = 0; k < across.width; ++k)
        sum += across.weights[j * across.width + k] *
               static_cast<float>(pixel[k * plane.pixel_stride]);
      narrowed[(row - *lowest) * width + (frame.mirrored ? width - 1 - j : j)] =
          Rounded(sum, blend);
    }
  }
  for (int64_t i = 0; i < height; ++i, out += width) {
    std::fill_n(out, width, 0.0F);
    for (int64_t k = 0; k < down.width; ++k) {
      const float* row = &narrowed[(down.firsts[i] + k - *lowest) * width];
      const float weight = down.weights[i * down.width + k];
      for (int64_t j = 0; j < width; ++j) out[j] += weight * row[j];
    }
    for (int64_t j = 0; j < width; ++j) out[j] = Rounded(out[j], blend);
  }
}

template void Cut(const Plane<uint8_t>&, const Frame&, Blend, float*);
template void Cut(const Plane<float>&, const Frame&, Blend, float*);

}  // namespace ddp
