#include "worker/engine/data/image_folder.h"

#include <algorithm>
#include <filesystem>
#include <set>

#include <absl/strings/ascii.h>

#include "common/base/digest.h"
#include "common/base/range.h"
#include "common/base/text.h"
#include "common/os/cores.h"
#include "worker/engine/data/parallel.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestImageFile = 500'000'000;
constexpr size_t kCheckBytes = 12;

// Without what file managers and notebooks leave behind.
std::vector<std::string> VisibleNames(const std::string& folder) {
  std::error_code error;
  const fs::directory_iterator first(folder, error);
  Require(!error, "cannot read ", folder, ": ", error.message(), ".");
  std::vector<std::string> names = ListFolder(folder);
  std::erase_if(names, [](const std::string& name) {
    return name.starts_with('.') || name == "__MACOSX" || name == "@eaDir";
  });
  std::sort(names.begin(), names.end());
  return names;
}

bool IsFolder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

// Other kinds of image count too, so that they are reported instead of silently left out.
bool IsNamedLikeImage(const std::string& path) {
  static const std::set<std::string> endings = {".jpg",  ".jpeg", ".jpe", ".jfif", ".png",
                                                ".bmp",  ".gif",  ".tif", ".tiff", ".webp",
                                                ".heic", ".avif", ".ppm", ".pgm"};
  return endings.contains(absl::AsciiStrToLower(fs::path(path).extension().string()));
}

bool IsSplit(const std::string& name) {
  static const std::set<std::string> splits = {"train", "training", "val",  "valid",  "validation",
                                               "dev",   "eval",     "test", "testing"};
  const std::string lower = absl::AsciiStrToLower(name);
  return splits.contains(lower.substr(0, lower.find_last_not_of("0123456789_-") + 1));
}

std::vector<std::string> ClassFoldersIn(const std::string& path) {
  std::vector<std::string> names = VisibleNames(path);
  std::erase_if(names, [&](const std::string& name) { return !IsFolder(path + "/" + name); });
  // One alone among others may be a class, as the trains of CIFAR-100 are.
  const int64_t splits = std::ranges::count_if(names, IsSplit);
  if (splits >= std::clamp<int64_t>(std::ssize(names), 1, 2) && 2 * splits >= std::ssize(names)) {
    Refuse(path, " has the subfolders ", Listed(names),
           ", which look like splits and not like classes. "
           "Give each split as its own data.train, data.validation or data.test. If they are "
           "classes, rename them.");
  }
  return names;
}

std::string ReadImageFile(const std::string& path) {
  return Must(ReadFile(path, kLargestImageFile));
}

std::string DigestOfPixels(absl::string_view content) {
  const Image image = DecodeImage(content, [](Size size) {
    return Extent{{0, size.height}, {0, size.width}};
  });
  return Digest().Add(std::as_bytes(std::span(image.pixels))).Hex();
}

class Scanner {
 public:
  explicit Scanner(const Request& request) : request_(request) {}

  void Walk(const std::string& folder, float label) {
    std::error_code ignored;
    const fs::path real = fs::canonical(folder, ignored);
    if (!open_.insert(real).second) return;  // A link to a folder above.
    std::vector<std::string> files;
    std::vector<std::string> folders;
    for (const std::string& name : VisibleNames(folder)) {
      const std::string path = absl::StrCat(folder, "/", name);
      if (IsFolder(path)) {
        folders.push_back(path);
      } else if (IsNamedLikeImage(name)) {
        files.push_back(path);
      }
    }
    for (const std::string& path : files) Add(path, label);
    for (const std::string& path : folders) Walk(path, label);
    open_.erase(real);
  }

  void Add(const std::string& path, float label) {
    constexpr size_t kAtOnce = 512;
    pending_.push_back({path, label});
    if (pending_.size() == kAtOnce) Check();
  }

  Source Finish(const std::string& name) {
    Check();
    const int64_t count = labels_.size() / int64_t{sizeof(float)};
    Require(count > 0, name, " holds no JPEG, PNG or WebP image",
            request_.labelled ? " in a subfolder. Put each class's images in a folder of its own. "
                              : ". ",
            source_.first_skipped);
    source_.images =
        std::make_shared<ImageFolder>(paths_.Finish(), ends_.Finish(), checks_.Finish(),
                                      digest_.Hex(), has_pixels_ ? pixels_.Hex() : "");
    source_.labels = Array::Within(name, labels_.Finish(), 0, kFloatType, {count});
    return std::move(source_);
  }

 private:
  struct Entry {
    std::string path;
    float label = 0;
    absl::StatusOr<std::string> digest = std::string();
    std::string pixels;
  };

  void Check() {
    // Decoding costs several times as much as checking, so a sample stands for the decoder.
    constexpr int64_t kFirstDecoded = 32;
    const int64_t earlier = labels_.size() / int64_t{sizeof(float)};
    InParallel(std::ssize(pending_), UsableCores(), [&](int64_t i) {
      pending_[i].digest = Catching([&] {
        const std::string content = ReadImageFile(pending_[i].path);
        CheckImage(content);
        std::string digest = Digest().Add(content).Hex();
        if (IsLossy(content) && (earlier + i < kFirstDecoded || digest.starts_with("00")))
          pending_[i].pixels = DigestOfPixels(content);
        return digest;
      });
    });
    for (const Entry& entry : std::exchange(pending_, {})) {
      if (!entry.digest.ok()) {
        NoteBadSample(
            request_,
            absl::StrCat(entry.path, " cannot be read: ", entry.digest.status().message()),
            source_);
        continue;
      }
      digest_.Add(*entry.digest);
      checks_.Append(entry.digest->substr(0, kCheckBytes));
      if (!entry.pixels.empty()) pixels_.Add(entry.pixels), has_pixels_ = true;
      paths_.Append(entry.path);
      const int64_t end = paths_.size();
      ends_.Append(std::span(&end, 1));
      labels_.Append(std::span(&entry.label, 1));
    }
  }

  const Request& request_;
  std::set<fs::path> open_;
  std::vector<Entry> pending_;
  Spill paths_;
  Spill ends_;
  Spill checks_;
  Spill labels_;
  Digest digest_;
  Digest pixels_;
  bool has_pixels_ = false;
  Source source_;
};

}  // namespace

std::string ImageFolder::Path(int64_t index) const {
  const int64_t first = index == 0 ? 0 : ends_.as<int64_t>()[index - 1];
  return std::string(paths_.text().substr(first, ends_.as<int64_t>()[index] - first));
}

Image ImageFolder::Read(int64_t index, ExtentChooser choose) const {
  const std::string path = Path(index);
  return Inside(path + " has changed since the job began", [&] {
    const std::string content = ReadImageFile(path);
    Require(Digest().Add(content).Hex().substr(0, kCheckBytes) ==
                checks_.text().substr(index * kCheckBytes, kCheckBytes),
            "it has another content. Put the earlier file back, and resume the job.");
    return DecodeImage(content, choose);
  });
}

Source ReadImageFolder(const std::vector<std::string>& paths, const Request& request) {
  Scanner scanner(request);
  if (!request.labelled) {
    for (const std::string& path : paths)
      IsFolder(path) ? scanner.Walk(path, 0) : scanner.Add(path, 0);
    return scanner.Finish(paths[0]);
  }
  std::set<std::string> all;
  for (const std::string& path : paths) {
    for (const std::string& name : ClassFoldersIn(path)) all.insert(name);
  }
  const std::vector<std::string> classes = request.schema && !request.schema->classes.empty()
                                               ? request.schema->classes
                                               : std::vector(all.begin(), all.end());
  for (const std::string& path : paths) {
    for (const std::string& name : ClassFoldersIn(path)) {
      const size_t label = FindName(classes, name);
      if (label == classes.size())
        Refuse(path, "/", name, " is no class of the training data, which has ", Listed(classes),
               ".");
      scanner.Walk(absl::StrCat(path, "/", name), static_cast<float>(label));
    }
  }
  Source source = scanner.Finish(paths[0]);
  source.schema.classes = classes;
  return source;
}

}  // namespace ddp::engine
