#pragma once

#include <cstdint>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/strings/string_view.h>

#include "worker/engine/data/image_transform.h"

namespace ddp::engine {

inline constexpr int64_t kMaxPixels = 100'000'000;

// Bytes as [row][column][red, green, blue].
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  std::vector<uint8_t> pixels;
};

// JPEG, PNG or WebP, whatever the file is called.
bool IsImage(absl::string_view content);

// Throws InputError unless all of the data is sound. Quicker than decoding it.
void CheckImage(absl::string_view content);

// Whether its pixels depend on the decoder: JPEG and WebP leave some rounding to that.
bool IsLossy(absl::string_view content);

// Names the part that the caller will read of an image of this size.
using ExtentChooser = absl::FunctionRef<Extent(Size)>;

// Gives the colours of Pillow's convert("RGB") in that part, or throws InputError.
Image DecodeImage(absl::string_view content, ExtentChooser choose);

}  // namespace ddp::engine
