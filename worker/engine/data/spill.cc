#include "worker/engine/data/spill.h"

#include <fcntl.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstring>

#include <absl/strings/match.h>
#include <zlib.h>

#include "common/base/text.h"
#include "worker/engine/data/file_watch.h"
#include "worker/engine/data/memo.h"

namespace ddp::engine {
namespace {

constexpr size_t kKeptInMemory = 4 << 20;

std::string TemporaryFolder() {
  const char* chosen = std::getenv("TMPDIR");
  return chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";
}

bool IsGzipped(absl::string_view bytes) { return absl::StartsWith(bytes, "\x1f\x8b"); }

}  // namespace

void Spill::Append(absl::string_view bytes) {
  pending_.append(bytes.data(), bytes.size());
  if (pending_.size() > kKeptInMemory) Flush();
}

void Spill::Flush() {
  const std::string folder = TemporaryFolder();
  absl::Status status;
  if (!file_.valid()) {
    std::string path = folder + "/ddp-data-XXXXXX";
    file_ = UniqueFd(mkostemp(path.data(), O_CLOEXEC));
    status = file_.valid() && unlink(path.c_str()) == 0 ? status
                                                        : SystemError("cannot write to " + folder);
  }
  // A file that unpacks to far more than it seems must not fill the disk for everyone.
  constexpr uint64_t kReserve = 64 << 20;
  if (struct statvfs disk = {}; status.ok() && fstatvfs(file_.get(), &disk) == 0 &&
                                disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < kReserve) {
    status = BadInput(folder, " is almost full");
  }
  if (status.ok()) status = WriteAll(file_.get(), folder, pending_);
  Require(status.ok(), "no room to unpack the data after ", FormatBytes(written_), ": ",
          status.message(), ". Point the worker's TMPDIR at a larger disk.");
  written_ += std::ssize(pending_);
  pending_.clear();
}

Pages Spill::Finish() {
  if (file_.valid()) {
    Flush();
    return Must(Pages::MapShared(file_.get(), written_));
  }
  Pages pages = Must(Pages::Allocate(size()));
  pending_.copy(pages.as<char>(), pending_.size());
  return pages;
}

Pages Inflate(const std::string& name, absl::string_view packed, bool raw) {
  z_stream stream = {};
  Require(inflateInit2(&stream, raw ? -MAX_WBITS : MAX_WBITS + 16) == Z_OK, "no memory to unpack ",
          name);
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> closer(&stream, inflateEnd);
  Spill spill;
  std::vector<Bytef> block(1 << 18);
  while (true) {
    const auto offered = static_cast<uInt>(std::min<size_t>(packed.size(), 1 << 30));
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(packed.data()));
    stream.avail_in = offered;
    stream.next_out = block.data();
    stream.avail_out = static_cast<uInt>(block.size());
    const int code = inflate(&stream, Z_NO_FLUSH);
    Require(code != Z_BUF_ERROR, name, " is truncated. Download or copy it again.");
    Require(code == Z_OK || code == Z_STREAM_END, name, " is a damaged ", raw ? "zip" : "gzip",
            " file. Download or copy it again.");
    packed.remove_prefix(offered - stream.avail_in);
    spill.Append(std::span(block).first(block.size() - stream.avail_out));
    if (code != Z_STREAM_END) continue;
    if (raw || !IsGzipped(packed)) return spill.Finish();
    inflateReset(&stream);  // Files that were joined with cat.
  }
}

Pages MapContent(const std::string& path) {
  Pages file = Must(MapWatchedFile(path));
  if (IsGzipped(file.text()))
    file = Memo::For({path})
               .With("unpacked")
               .Recall([&] { return std::vector{Inflate(path, file.text(), false)}; })
               .at(0);
  Require(!file.text().empty(), path, " is empty. Download or copy it again.");
  return file;
}

}  // namespace ddp::engine
