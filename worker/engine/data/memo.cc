// A memo's file has the number of its pieces and their sizes, as int64, and then the pieces. Each
// of those three parts and each piece begins on a multiple of 64 bytes. Only the build that wrote a
// file finds it.

#include "worker/engine/data/memo.h"

#include <link.h>
#include <sys/stat.h>

#include <filesystem>
#include <optional>

#include "common/base/digest.h"
#include "common/base/range.h"
#include "common/base/require.h"
#include "common/os/cache.h"

namespace ddp::engine {
namespace {

constexpr int64_t kArrayAlignment = 64;

// The program and its libraries, among which are the images' decoders.
const std::string& BuildDigest() {
  static const std::string digest = [] {
    Digest files;
    dl_iterate_phdr(
        [](dl_phdr_info* loaded, size_t, void* sum) {
          struct stat facts = {};
          const absl::string_view name = loaded->dlpi_name;
          stat(name.empty() ? "/proc/self/exe" : name.data(), &facts);
          static_cast<Digest*>(sum)->Add(
              absl::StrCat(facts.st_size, " ", facts.st_mtim.tv_sec, " ", facts.st_mtim.tv_nsec));
          return 0;
        },
        &files);
    return files.Hex();
  }();
  return digest;
}

std::optional<std::vector<Pages>> ReadPieces(const std::string& path) {
  const Pages file = Pages::MapFile(path).value_or(Pages());
  const int64_t size = std::ssize(file.bytes());
  const int64_t count = size >= kArrayAlignment ? file.as<int64_t>()[0] : -1;
  if (count < 0 || count > (size - kArrayAlignment) / 8) return std::nullopt;
  std::vector<Pages> pieces;
  int64_t at = kArrayAlignment + RoundUp(8 * count, kArrayAlignment);
  for (const int64_t bytes : std::span(file.as<int64_t>() + kArrayAlignment / 8, count)) {
    if (bytes < 0 || bytes > size - at) return std::nullopt;
    pieces.push_back(file.Part(std::exchange(at, at + RoundUp(bytes, kArrayAlignment)), bytes));
  }
  return pieces;
}

absl::Status WritePieces(const std::string& path, const std::vector<Pages>& pieces) {
  static constexpr char kZeros[kArrayAlignment] = {};
  std::vector<int64_t> header(kArrayAlignment / 8);
  header[0] = std::ssize(pieces);
  std::vector<absl::string_view> parts = {""};
  for (const Pages& piece : pieces) header.push_back(std::ssize(piece.bytes()));
  header.resize(RoundUp(std::ssize(header), kArrayAlignment / 8));
  parts[0] = {reinterpret_cast<const char*>(header.data()), 8 * header.size()};
  for (const Pages& piece : pieces)
    parts.insert(parts.end(), {piece.text(), {kZeros, -piece.text().size() % kArrayAlignment}});
  return WriteFileAtomically(path, absl::StrCat(path, ".", absl::Hex(RandomBits())), parts);
}

}  // namespace

Memo Memo::For(const std::vector<std::string>& paths) {
  const char* given = std::getenv("DDP_STAGED");
  if (given == nullptr || paths.empty()) return {};
  const std::string cache = absl::StrCat(given, "/");
  Memo memo;
  memo.key_ = BuildDigest();
  memo.folder_ =
      absl::StrCat(paths[0].substr(0, paths[0].find('/', cache.size())), "/", Cache::kDerived);
  for (const std::string& path : paths) {
    if (!path.starts_with(cache)) return {};
    memo = memo.With(path);
  }
  return memo;
}

Memo Memo::With(absl::string_view more) const {
  Memo narrower = *this;
  narrower.key_ = Digest().Add(key_).Add(more).Hex();
  return narrower;
}

std::vector<Pages> Memo::Recall(const std::function<std::vector<Pages>()>& make) const {
  if (!keeps()) return make();
  const std::string path = absl::StrCat(folder_, "/", key_);
  if (std::optional<std::vector<Pages>> kept = ReadPieces(path)) return *std::move(kept);
  std::vector<Pages> made = make();
  std::error_code ignored;
  std::filesystem::create_directory(folder_, ignored);
  WritePieces(path, made).IgnoreError();  // It only saves time.
  return ReadPieces(path).value_or(made);
}

std::string Memo::RecallText(const std::function<std::string()>& make) const {
  return keeps() ? std::string(Recall([&] { return std::vector{PagesOf(make())}; }).at(0).text())
                 : make();
}

Pages PagesOf(absl::string_view bytes) {
  Pages pages = Must(Pages::Allocate(std::ssize(bytes)));
  bytes.copy(pages.as<char>(), bytes.size());
  return pages;
}

}  // namespace ddp::engine
