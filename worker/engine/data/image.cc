#include "worker/engine/data/image.h"

#include <jpeglib.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <memory>

#include <absl/strings/match.h>
// After jpeglib.h, which it needs.
#include <jerror.h>
#include <png.h>
#include <webp/decode.h>

#include "common/base/require.h"
#include "common/base/text.h"

// libjpeg and libpng report errors by longjmp. So each decoder keeps all that has a destructor in
// its members, and none of it between setjmp and the library.
namespace ddp::engine {
namespace {

bool IsJpeg(absl::string_view content) { return absl::StartsWith(content, "\xff\xd8\xff"); }
bool IsPng(absl::string_view content) { return absl::StartsWith(content, "\x89PNG"); }

bool IsWebp(absl::string_view content) {
  return absl::StartsWith(content, "RIFF") &&
         absl::StartsWith(absl::ClippedSubstr(content, 8), "WEBP");
}

void CheckSize(int64_t height, int64_t width) {
  if (height * width <= kMaxPixels) return;
  Refuse("it has ", width, " × ", height, " pixels; the limit is ", WithCommas(kMaxPixels));
}

class JpegDecoder {
 public:
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  Image Run(absl::string_view content, unsigned shrink, ExtentChooser choose) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = Fail;
    errors_.emit_message = Note;
    if (setjmp(escape_) != 0) Refuse(message_);
    jpeg_create_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, reinterpret_cast<const uint8_t*>(content.data()), content.size());
    jpeg_read_header(&jpeg_, TRUE);
    CheckSize(jpeg_.image_height, jpeg_.image_width);
    jpeg_.out_color_space = jpeg_.num_components == 4 ? JCS_CMYK : JCS_RGB;
    jpeg_.scale_denom = shrink;
    jpeg_start_decompress(&jpeg_);
    image_.height = jpeg_.output_height;
    image_.width = jpeg_.output_width;
    image_.pixels.resize(image_.height * image_.width * jpeg_.output_components);
    Read(choose({image_.height, image_.width}));
    if (jpeg_.out_color_space == JCS_CMYK) RemoveBlack();
    return std::move(image_);
  }

 private:
  // The rows above the extent are read as well: most of their cost cannot be skipped.
  void Read(const Extent& extent) {
    // Colours are stored for up to four columns at once, and blended with their neighbours'.
    constexpr int64_t kMargin = 4;
    JDIMENSION left = std::max<int64_t>(extent.columns.first - kMargin, 0);
    JDIMENSION width = std::min(extent.columns.end + kMargin, image_.width) - left;
    jpeg_crop_scanline(&jpeg_, &left, &width);
    while (jpeg_.output_scanline < extent.rows.end) {
      uint8_t* row =
          &image_.pixels[(jpeg_.output_scanline * image_.width + left) * jpeg_.output_components];
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
  }

  [[noreturn]] static void Fail(j_common_ptr jpeg) {
    auto& decoder = *static_cast<JpegDecoder*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, decoder.message_);
    std::longjmp(decoder.escape_, 1);
  }

  // libjpeg only warns of lost data, and fills the rest with grey.
  static void Note(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    if (level < 0 && (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER ||
                      code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC)) {
      Fail(jpeg);
    }
  }

  // JPEG files hold their inks inverted, so a colour is its product with the black.
  void RemoveBlack() {
    std::vector<uint8_t>& pixels = image_.pixels;
    for (size_t i = 0; i < pixels.size() / 4; ++i) {
      const int black = pixels[4 * i + 3];
      for (size_t c = 0; c < 3; ++c)
        pixels[3 * i + c] = static_cast<uint8_t>((pixels[4 * i + c] * black + 127) / 255);
    }
    pixels.resize(pixels.size() / 4 * 3);
  }

  jpeg_decompress_struct jpeg_ = {};
  jpeg_error_mgr errors_ = {};
  std::jmp_buf escape_ = {};
  char message_[JMSG_LENGTH_MAX] = {};
  Image image_;
};

class PngDecoder {
 public:
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Image Run(absl::string_view content) {
    rest_ = content;
    png_ =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, this, Fail, [](png_structp, const char*) {});
    info_ = png_create_info_struct(png_);
    Require(info_ != nullptr, "no memory to decode it");
    if (setjmp(png_jmpbuf(png_)) != 0) Refuse(message_);
    png_set_read_fn(png_, this, Read);
    png_read_info(png_, info_);
    image_.height = png_get_image_height(png_, info_);
    image_.width = png_get_image_width(png_, info_);
    CheckSize(image_.height, image_.width);
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_gray_to_rgb(png_);
    const int passes = png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    image_.pixels.resize(image_.height * image_.width * 3);
    for (int64_t row = 0; row < passes * image_.height; ++row)
      png_read_row(png_, &image_.pixels[row % image_.height * image_.width * 3], nullptr);
    return std::move(image_);
  }

 private:
  static void Fail(png_structp png, const char* message) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->message_ = message;
    png_longjmp(png, 1);
  }

  static void Read(png_structp png, png_bytep out, size_t size) {
    absl::string_view& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, "Premature end of PNG file");
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(out), size));
  }

  png_structp png_ = nullptr;
  png_infop info_ = nullptr;
  absl::string_view rest_;
  std::string message_;
  Image image_;
};

Image DecodeWebp(absl::string_view content) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(content.data());
  WebPBitstreamFeatures features;
  Require(WebPGetFeatures(bytes, content.size(), &features) == VP8_STATUS_OK,
          "its header is damaged");
  Require(features.has_animation == 0, "it is an animation");
  CheckSize(features.height, features.width);
  Image image = {features.height, features.width};
  image.pixels.resize(image.height * image.width * 3);
  Require(WebPDecodeRGBInto(bytes, content.size(), image.pixels.data(), image.pixels.size(),
                            3 * features.width) != nullptr,
          "it is truncated or damaged");
  return image;
}

Image Decode(absl::string_view content, unsigned shrink, ExtentChooser choose) {
  Require(IsImage(content), "it is no JPEG, PNG or WebP file");
  if (IsWebp(content)) return DecodeWebp(content);
  return IsJpeg(content) ? JpegDecoder().Run(content, shrink, choose) : PngDecoder().Run(content);
}

}  // namespace

bool IsImage(absl::string_view content) {
  return IsJpeg(content) || IsPng(content) || IsWebp(content);
}

bool IsLossy(absl::string_view content) { return IsJpeg(content) || IsWebp(content); }

void CheckImage(absl::string_view content) {
  Decode(content, 8, [](Size size) { return Extent{{0, size.height}, {0, size.width}}; });
}

Image DecodeImage(absl::string_view content, ExtentChooser choose) {
  return Decode(content, 1, choose);
}

}  // namespace ddp::engine
