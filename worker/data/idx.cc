#include "worker/data/idx.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include <zlib.h>

#include "common/files.h"
#include "common/text.h"

namespace ddp {
namespace {

constexpr int64_t kMostSamples = std::numeric_limits<int32_t>::max();
constexpr int64_t kDeflatesBestRatio = 1032;

template <typename T>
T BigEndian(const std::byte* bytes) {
  std::byte native[sizeof(T)];
  std::memcpy(native, bytes, sizeof native);
  if constexpr (std::endian::native == std::endian::little) std::reverse(native, std::end(native));
  return std::bit_cast<T>(native);
}

template <typename T>
float AsFloat(const std::byte* bytes) {
  return static_cast<float>(BigEndian<T>(bytes));
}

struct ElementType {
  uint8_t code;
  int64_t size;
  float (*convert)(const std::byte*);
};

constexpr ElementType kElementTypes[] = {{0x08, 1, nullptr},          {0x09, 1, AsFloat<int8_t>},
                                         {0x0b, 2, AsFloat<int16_t>}, {0x0c, 4, AsFloat<int32_t>},
                                         {0x0d, 4, AsFloat<float>},   {0x0e, 8, AsFloat<double>}};

// zlib passes a file that is not gzipped through as it is.
class Stream {
 public:
  Stream(std::string path, UniqueFd fd)
      : path_(std::move(path)), file_(gzdopen(fd.Release(), "rb"), gzclose) {
    gzbuffer(file_.get(), 1 << 17);
  }

  bool gzipped() const { return gzdirect(file_.get()) == 0; }

  absl::Status Read(std::span<std::byte> out) {
    const size_t count = gzfread(out.data(), 1, out.size(), file_.get());
    DDP_RETURN_IF_ERROR(Health());
    return count == out.size() ? absl::OkStatus() : Truncated();
  }

  // Reaching the end is also what makes zlib verify the checksum.
  absl::Status ExpectEnd() {
    if (gzgetc(file_.get()) == -1) return Health();
    return BadInput(path_, " holds more data than its header declares. Write it again.");
  }

  absl::Status Truncated() const {
    return BadInput(path_, " is truncated: it ends before the data that its header declares. ",
                    "Download or copy it again.");
  }

 private:
  absl::Status Health() const {
    int code = Z_OK;
    gzerror(file_.get(), &code);
    if (code == Z_OK) return absl::OkStatus();
    if (code == Z_BUF_ERROR) return Truncated();
    if (code == Z_ERRNO) return SystemError("cannot read " + path_);
    return BadInput(path_, " is a damaged gzip file. Download or copy it again.");
  }

  std::string path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

absl::Status ReadAsFloats(Stream& stream, const std::string& path, const ElementType& type,
                          std::span<float> out) {
  constexpr size_t kBlock = 8192;
  std::vector<std::byte> block(kBlock * type.size);
  for (size_t done = 0; done < out.size(); done += kBlock) {
    const size_t count = std::min(kBlock, out.size() - done);
    DDP_RETURN_IF_ERROR(stream.Read({block.data(), count * type.size}));
    for (size_t i = 0; i < count; ++i) {
      out[done + i] = type.convert(&block[i * type.size]);
      if (!std::isfinite(out[done + i])) {
        return BadInput(path, ": value ", done + i, " is not a finite number. Repair the data.");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<IdxArray> ReadIdx(const std::string& path) {
  DDP_ASSIGN_OR_RETURN(OpenFile file, OpenRegularFile(path));
  if (file.size == 0) return BadInput(path, " is empty. Download or copy it again.");
  Stream stream(path, std::move(file.fd));

  std::byte word[4];
  DDP_RETURN_IF_ERROR(stream.Read(word));
  const auto magic = BigEndian<uint32_t>(word);
  const auto* type =
      std::find_if(std::begin(kElementTypes), std::end(kElementTypes),
                   [&](const ElementType& known) { return known.code == magic >> 8; });
  IdxArray array;
  array.shape.resize(magic & 0xff);
  if (type == std::end(kElementTypes) || array.shape.empty()) {
    return BadInput(path, " is not an IDX file: it begins with ",
                    Quoted({reinterpret_cast<const char*>(word), sizeof word}),
                    ". Give a file in MNIST's format, plain or gzipped.");
  }
  for (int64_t& size : array.shape) {
    DDP_RETURN_IF_ERROR(stream.Read(word));
    size = BigEndian<uint32_t>(word);
  }

  const int64_t count = Volume(array.shape);
  if (count == 0) return BadInput(path, " holds no data: its shape is ", FormatShape(array.shape));
  if (count > file.size * (stream.gzipped() ? kDeflatesBestRatio : 1) / type->size) {
    return stream.Truncated();
  }
  array.is_bytes = type->convert == nullptr;
  const int64_t bytes = count * (array.is_bytes ? 1 : int64_t{sizeof(float)});
  if (bytes > MemoryLimitBytes() || array.shape[0] > kMostSamples) {
    return BadInput(path, " declares ", Count(array.shape[0], "sample"), " in ", FormatBytes(bytes),
                    ". The limits are ", WithCommas(kMostSamples), " samples and this worker's ",
                    FormatBytes(MemoryLimitBytes()), " of memory.");
  }
  DDP_ASSIGN_OR_RETURN(array.elements, Within(path, Pages::Allocate(bytes)));
  DDP_RETURN_IF_ERROR(array.is_bytes ? stream.Read(array.elements.bytes())
                                     : ReadAsFloats(stream, path, *type,
                                                    {array.elements.as<float>(), size_t(count)}));
  DDP_RETURN_IF_ERROR(stream.ExpectEnd());
  return array;
}

}  // namespace ddp
