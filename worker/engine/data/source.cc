#include "worker/engine/data/source.h"

#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "common/base/text.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/csv.h"
#include "worker/engine/data/idx.h"
#include "worker/engine/data/image_folder.h"
#include "worker/engine/data/npy.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

constexpr int64_t kCifarImage = 3 * 32 * 32;

// "data.npz#x", unless a file really has that name.
struct Place {
  explicit Place(const std::string& given) : path(given) {
    std::error_code ignored;
    const size_t mark = given.rfind('#');
    if (mark == std::string::npos || std::filesystem::exists(given, ignored)) return;
    if (!std::filesystem::is_regular_file(given.substr(0, mark), ignored)) return;
    path = given.substr(0, mark);
    member = given.substr(mark + 1);
  }

  std::string path;
  std::string member;
};

std::string FirstOf(const Npz& archive, std::initializer_list<const char*> usual) {
  for (const std::string& name : archive.names()) {
    for (const char* known : usual) {
      if (absl::EqualsIgnoreCase(name, known)) return name;
    }
  }
  return "";
}

std::string LabelsIn(const Npz& archive) {
  return FirstOf(archive, {"labels", "label", "y", "targets", "target"});
}

[[noreturn]] void AskForMember(const std::string& path, const Npz& archive) {
  Refuse(path, " holds the arrays ", absl::StrJoin(archive.names(), ", "), ". Say which, as in ",
         std::filesystem::path(path).filename().string(), "#", archive.names()[0], ".");
}

Array ReadArray(const Place& place, const Pages& content, bool labels) {
  const absl::string_view text = content.text();
  if (IsNpz(text)) {
    const Npz archive(place.path, content);
    std::string name = place.member;
    if (name.empty())
      name = labels ? LabelsIn(archive)
                    : FirstOf(archive, {"x", "inputs", "images", "data", "features"});
    if (name.empty() && archive.names().size() > 1) AskForMember(place.path, archive);
    return archive.Read(name.empty() ? archive.names()[0] : name);
  }
  Require(place.member.empty(), place.path, " is no NPZ archive. Remove #", Printable(place.member),
          ".");
  if (IsNpy(text)) return ReadNpy(place.path, content);
  if (IsIdx(text)) return ReadIdx(place.path, content);
  Require(
      text.size() < 2 || text[0] != '\x80' || text[1] < 2 || text[1] > 5, place.path,
      " is a pickle, which is refused because loading it can run code. Save it with numpy.save; "
      "of CIFAR, take the binary version.");
  Refuse(place.path, " is truncated or in no known format: it begins with ",
         Quoted(text.substr(0, 8)),
         ". Give NPY, NPZ, IDX, CSV, CIFAR's binary files or a folder of images; for tokens, set "
         "data.tokens.");
}

// Bytes before each image: one label, or a coarse and a fine one. 0 if it is no CIFAR file.
int64_t CifarLabelBytes(const std::string& path, absl::string_view content) {
  if (!absl::StrContains(absl::AsciiStrToLower(std::filesystem::path(path).filename().string()),
                         ".bin"))
    return 0;
  for (const int64_t bytes : {1, 2}) {
    if (content.size() % (bytes + kCifarImage) == 0) return bytes;
  }
  return 0;
}

Source ReadCifar(const v1::DataFiles& files, int64_t label_bytes) {
  Spill images;
  Spill labels;
  for (const std::string& path : files.inputs()) {
    const Pages content = MapContent(path);
    absl::string_view rest = content.text();
    Require(rest.size() % (label_bytes + kCifarImage) == 0, path,
            " is truncated, or not a CIFAR file like the first. Download it again.");
    for (; !rest.empty(); rest.remove_prefix(label_bytes + kCifarImage)) {
      labels.Append(rest.substr(label_bytes - 1, 1));
      images.Append(rest.substr(label_bytes, kCifarImage));
    }
  }
  const int64_t count = labels.size();
  const std::string name = absl::StrJoin(files.inputs(), ", ");
  return {.inputs = {Array::Within(name, images.Finish(), 0, kByteType, {count, 3, 32, 32})},
          .labels = Array::Within(name, labels.Finish(), 0, kByteType, {count})};
}

Source ReadTokens(const Place& place, const Pages& content, const Request& request) {
  const v1::TokenOptions& options = request.spec.tokens();
  Array tokens;
  if (IsNpy(content.text()) || IsNpz(content.text())) {
    tokens = ReadArray(place, content, false);
    Require(tokens.shape.size() == 1, tokens.name, " has the shape ", FormatShape(tokens.shape),
            ", but data.tokens needs one run of tokens. Flatten it.");
  } else {
    const std::string& dtype = options.dtype();
    const ElementType type = {dtype[0], std::stoi(dtype.substr(dtype.find('t') + 1)) / 8};
    const int64_t bytes = std::ssize(content.bytes());
    Require(bytes % type.size == 0, place.path, " does not hold a whole number of ", dtype,
            " tokens. Check data.tokens.dtype.");
    tokens = Array::Within(place.path, content, 0, type, {bytes / type.size});
  }
  const int64_t needed = options.context() + (request.labelled ? 1 : 0);
  Require(tokens.rows() >= needed, tokens.name, " has ", Count(tokens.rows(), "token"),
          ", and a window needs ", needed, ". Lower data.tokens.context.");
  tokens.shape = {(tokens.rows() - needed) / options.stride() + 1, options.context()};
  tokens.strides = {options.stride() * tokens.type.size, tokens.type.size};
  Source source = {.inputs = {tokens}, .labels = tokens};
  source.labels->start += tokens.type.size;
  return source;
}

Source ReadInputs(const v1::DataFiles& files, const Request& request) {
  const Place first(files.inputs(0));
  const auto alone = [&] {
    Require(files.inputs_size() == 1, first.path, " must be the only entry.");
  };
  if (std::error_code ignored; std::filesystem::is_directory(first.path, ignored))
    return alone(), ReadImageFolder({first.path}, request);
  const Pages content = MapContent(first.path);
  const absl::string_view text = content.text();
  if (request.spec.has_tokens()) return alone(), ReadTokens(first, content, request);
  if (!request.labelled && IsImage(text))
    return ReadImageFolder({files.inputs().begin(), files.inputs().end()}, request);
  if (const int64_t bytes = CifarLabelBytes(first.path, text); bytes > 0 && !IsNpy(text))
    return ReadCifar(files, bytes);
  if (IsCsv(first.path, text))
    return alone(), ReadCsv(first.path, content, request, files.labels().empty());

  Source source;
  if (IsNpz(text)) {
    const Npz archive(first.path, content);
    for (const std::string& name : request.input_names) {
      if (files.inputs_size() > 1 || !first.member.empty() || !archive.Has(name)) break;
      source.inputs.push_back(archive.Read(name));
    }
    if (files.labels().empty() && !LabelsIn(archive).empty())
      source.labels = archive.Read(LabelsIn(archive));
  }
  if (source.inputs.empty()) source.inputs.push_back(ReadArray(first, content, false));
  for (int i = 1; i < files.inputs_size(); ++i) {
    const Place place(files.inputs(i));
    source.inputs.push_back(ReadArray(place, MapContent(place.path), false));
  }
  return source;
}

}  // namespace

void NoteBadSample(const Request& request, const std::string& problem, Source& source) {
  Require(request.spec.on_bad_sample() == "skip", problem,
          ". Repair or remove it, or set data.on_bad_sample: skip.");
  if (source.skipped++ == 0) source.first_skipped = problem;
}

Source ReadSource(const v1::DataFiles& files, const std::string& key, const Request& request) {
  Source source = Inside(key + ".inputs", [&] { return ReadInputs(files, request); });
  if (!files.labels().empty()) {
    Require(source.skipped == 0, key,
            ".labels: samples were skipped, so a separate file of labels no longer "
            "fits. Repair them: ",
            source.first_skipped);
    const Place place(files.labels());
    source.labels =
        Inside(key + ".labels", [&] { return ReadArray(place, MapContent(place.path), true); });
  }
  if (!request.labelled) source.labels.reset();
  return source;
}

}  // namespace ddp::engine
