#pragma once

#include <cstdint>
#include <vector>

#include <absl/strings/string_view.h>

namespace ddp {

inline constexpr int64_t kMostPixels = 100'000'000;

// Bytes as [row][column][red, green, blue].
struct Image {
  int64_t height = 0;
  int64_t width = 0;
  std::vector<uint8_t> pixels;
};

// JPEG or PNG, whatever the file is called.
bool IsImage(absl::string_view content);

// Gives the colours of Pillow's convert("RGB"), or throws InputError. With `quickly`, all of the
// data is still checked, but the image may come out smaller.
Image DecodeImage(absl::string_view content, bool quickly);

}  // namespace ddp
