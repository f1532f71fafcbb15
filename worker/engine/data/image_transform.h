#pragma once

#include <cstdint>
#include <optional>

#include "common/base/range.h"
#include "common/base/shape.h"

namespace ddp::v1 {
class DataSpec;
}

namespace ddp::engine {

struct Size {
  int64_t height = 0;
  int64_t width = 0;

  bool operator==(const Size&) const = default;
};

// Where a sample is cut from its picture. What lies outside the picture is zero.
struct Frame {
  Size resized;
  Size size;
  int64_t top = 0;
  int64_t left = 0;
  bool mirrored = false;
};

// A part of a picture.
struct Extent {
  Range rows;
  Range columns;
};

// Holds every pixel that a blending Cut reads.
Extent ExtentOf(const Frame& frame, Size picture);

// Resize, crop and flip, as torchvision's transforms do them on Pillow's images.
class ImageTransform {
 public:
  ImageTransform() = default;
  // `stored` is the size of all pictures, and `wanted` the model's; either is -1 where it is open.
  ImageTransform(const v1::DataSpec& spec, Size stored, Size wanted);
  static bool IsAskedFor(const v1::DataSpec& spec);

  Size size() const { return size_; }
  // Without `key`, from the centre and unflipped.
  Frame Choose(Size picture, std::optional<uint64_t> key) const;

 private:
  Size Resized(Size picture) const;

  Shape resize_;
  Size size_;
  bool random_crop_ = false;
  int64_t padding_ = 0;
  bool flip_ = false;
};

// A picture with kChannels values a pixel.
template <typename T, int kChannels>
struct Pixels {
  const T* values;
  Size size;
};

enum class Blend {
  kFloats,
  kBytes,  // Rounds after each direction.
  kNone,   // Takes the nearest pixel, as class numbers need.
};

// Writes the first `planes` channels, one after the other.
template <typename T, int kChannels>
void Cut(const Pixels<T, kChannels>& picture, const Frame& frame, Blend blend, int64_t planes,
         float* out);

}  // namespace ddp::engine
