#include "worker/engine/data/source.h"

#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "common/base/text.h"
#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/csv.h"
#include "worker/engine/data/formats.h"
#include "worker/engine/data/idx.h"
#include "worker/engine/data/image_folder.h"
#include "worker/engine/data/npy.h"
#include "worker/engine/data/shards.h"
#include "worker/engine/data/source_memo.h"
#include "worker/engine/data/spill.h"

namespace ddp::engine {
namespace {

constexpr int64_t kCifarImage = 3 * 32 * 32;

struct Place {
  std::string path;
  std::string member;
};
using Places = std::vector<Place>;

// Each entry is a path or a pattern, and may end as "data.npz#x" does, unless a file has that name.
template <typename Entries>
Places PlacesOf(const Entries& entries) {
  std::error_code ignored;
  Places places;
  for (const std::string& given : entries) {
    const size_t mark = given.rfind('#');
    const bool has_member =
        mark != std::string::npos && !std::filesystem::exists(Glob(given)[0], ignored) &&
        std::filesystem::is_regular_file(Glob(given.substr(0, mark))[0], ignored);
    for (const std::string& path : Glob(has_member ? given.substr(0, mark) : given))
      places.push_back({path, has_member ? given.substr(mark + 1) : ""});
  }
  return places;
}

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

// Empty if it has none for this input of the model's. ddpctl.prepare numbers a tuple's.
std::string MemberFor(const Npz& archive, const Request& request, size_t input) {
  for (const std::string& name : {request.input_names[input], absl::StrCat("input", input)}) {
    if (archive.Has(name)) return name;
  }
  return "";
}

std::string InputsIn(const Npz& archive) {
  std::string usual = FirstOf(archive, {"x", "inputs", "images", "data", "features"});
  if (usual.empty()) usual = FirstOf(archive, {"input_ids", "pixel_values"});
  std::vector<std::string> others = archive.names();
  std::erase(others, LabelsIn(archive));
  return usual.empty() && others.size() == 1 ? others[0] : usual;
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
    if (name.empty()) name = labels ? LabelsIn(archive) : InputsIn(archive);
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
  RefuseForeignFile(place.path, text);
  Refuse(place.path, " is truncated or in no known format: it begins with ",
         Quoted(text.substr(0, 8)),
         ". Give NPY, NPZ, IDX, CSV, CIFAR's binary files or a folder of images; for tokens, set "
         "data.tokens. For other formats, see ddpctl.prepare.");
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

Source ReadCifar(const std::vector<std::string>& paths, int64_t label_bytes) {
  Spill images;
  Spill labels;
  for (const std::string& path : paths) {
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
  const std::string name = absl::StrJoin(paths, ", ");
  return {.inputs = {Array::Within(name, images.Finish(), 0, kByteType, {count, 3, 32, 32})},
          .labels = Array::Within(name, labels.Finish(), 0, kByteType, {count})};
}

Source ReadTokens(const Place& place, const Pages& content, const Request& request) {
  const v1::TokenOptions& options = request.spec.tokens();
  Array tokens;
  if (IsNpy(content.text()) || IsNpz(content.text())) {
    tokens = ReadArray(place, content, false);
    Require(tokens.shape.size() == 1, tokens.name, " has the shape ", FormatShape(tokens.shape),
            ", but data.tokens needs one run of tokens. Flatten it, or remove data.tokens.");
  } else {
    const std::string& dtype = options.dtype();
    const ElementType type = {dtype[0], std::stoi(dtype.substr(dtype.find('t') + 1)) / 8};
    const int64_t bytes = std::ssize(content.bytes());
    if (type.size > 1 || !IsText(content.text())) RefuseForeignFile(place.path, content.text());
    const bool is_utf16 = absl::StartsWith(content.text(), "\xff\xfe") &&
                          IsText(AsciiOf(content.text().substr(0, 64)));
    Require(
        type.size == 1 || !(IsText(content.text()) || is_utf16), place.path, " is text, not ",
        dtype,
        " tokens. Tokenise it, and write the data set with ddpctl.prepare(dataset, path). To train "
        "on its bytes, set data.tokens.dtype: uint8.");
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
  if (request.shifts_tokens) source.labels->start += tokens.type.size;
  return source;
}

// One file with the first input, and perhaps with the other inputs and the labels.
Source ReadShard(const Place& place, const Request& request, bool holds_all, bool with_labels) {
  const Pages content = MapContent(place.path);
  if (request.spec.has_tokens()) return ReadTokens(place, content, request);
  Source source;
  if (IsNpz(content.text())) {
    const Npz archive(place.path, content);
    for (size_t i = 0; holds_all && place.member.empty() && i < request.input_names.size(); ++i) {
      const std::string name = MemberFor(archive, request, i);
      if (name.empty()) break;
      source.inputs.push_back(archive.Read(name));
    }
    if (with_labels && !LabelsIn(archive).empty()) source.labels = archive.Read(LabelsIn(archive));
  }
  if (source.inputs.empty()) source.inputs.push_back(ReadArray(place, content, false));
  return source;
}

Source JoinDataShards(const Places& places, const Request& request, bool holds_all,
                      bool with_labels) {
  std::vector<std::vector<Array>> inputs;
  std::vector<Array> labels;
  for (const Place& place : places) {
    const Source shard = ReadShard(place, request, holds_all, with_labels);
    if (inputs.empty()) inputs.resize(shard.inputs.size());
    Require(shard.inputs.size() == inputs.size() &&
                (&place == places.data() || shard.labels.has_value() == !labels.empty()),
            place.path, " does not hold the same arrays as ", places[0].path,
            ". Give shards of one data set.");
    for (size_t i = 0; i < inputs.size(); ++i) inputs[i].push_back(shard.inputs[i]);
    if (shard.labels) labels.push_back(*shard.labels);
    for (const Array& other : {shard.inputs.back(), shard.labels.value_or(shard.inputs[0])}) {
      Require(places.size() == 1 || other.rows() == shard.inputs[0].rows(), place.path,
              " holds arrays of unequal lengths. Save it again.");
    }
  }
  Source source;
  for (const std::vector<Array>& shards : inputs) source.inputs.push_back(Joined(shards));
  if (!labels.empty()) source.labels = Joined(labels);
  return source;
}

Array ReadArrays(const Places& places, bool labels) {
  std::vector<Array> shards;
  for (const Place& place : places)
    shards.push_back(ReadArray(place, MapContent(place.path), labels));
  return Joined(std::move(shards));
}

Source ReadInputs(const v1::DataFiles& files, const Request& request, bool with_labels) {
  const Memo memo = MemoFor(files, request);
  const Places all = PlacesOf(files.inputs());
  std::vector<std::string> paths;
  for (const Place& place : all) paths.push_back(place.path);
  if (std::error_code ignored; std::filesystem::is_directory(paths[0], ignored)) {
    RefuseForeignFolder(paths[0]);
    return RecallSource(memo, [&] { return ReadImageFolder(paths, request); });
  }
  const Pages content = MapContent(paths[0]);
  const absl::string_view text = content.text();
  if (request.spec.has_tokens()) return JoinDataShards(all, request, true, with_labels);
  if (IsImage(text) && (!request.labelled || !with_labels)) {
    Request unlabelled = request;
    unlabelled.labelled = false;
    return RecallSource(memo, [&] { return ReadImageFolder(paths, unlabelled); });
  }
  Require(!IsImage(text), paths[0],
          " is an image, which has no label. Give the folder that has a "
          "subfolder for each class.");
  if (const int64_t bytes = CifarLabelBytes(paths[0], text); bytes > 0 && !IsNpy(text))
    return RecallSource(memo, [&] { return ReadCifar(paths, bytes); });
  RefuseForeignFile(paths[0], text);
  if (IsCsv(paths[0], text))
    return RecallSource(memo, [&] { return ReadCsv(paths, content, request, with_labels); });

  // A list has an entry for each input, unless its first file has all of them.
  const size_t wanted = request.input_names.size();
  if (files.inputs_size() == 1 || wanted <= 1 ||
      (IsNpz(text) && all[0].member.empty() &&
       !MemberFor(Npz(paths[0], content), request, wanted - 1).empty()))
    return JoinDataShards(all, request, true, with_labels);
  Source source =
      JoinDataShards(PlacesOf(std::vector{files.inputs(0)}), request, false, with_labels);
  for (int i = 1; i < files.inputs_size(); ++i)
    source.inputs.push_back(ReadArrays(PlacesOf(std::vector{files.inputs(i)}), false));
  return source;
}

// Shards that are out of step would give every later sample another's label.
void RequireSameShards(const Array& inputs, const Array& other) {
  if (inputs.shards == nullptr || other.shards == nullptr ||
      inputs.shards->ends.size() != other.shards->ends.size())
    return;
  for (size_t i = 0; i < inputs.shards->arrays.size(); ++i) {
    const Array& a = inputs.shards->arrays[i];
    const Array& b = other.shards->arrays[i];
    Require(a.rows() == b.rows(), a.name, " has ", Count(a.rows(), "sample"), ", but ", b.name,
            " has ", WithCommas(b.rows()), ". Give shards that belong together, in one order.");
  }
}

}  // namespace

size_t FindName(const std::vector<std::string>& names, const std::string& name) {
  const auto exact = std::ranges::find(names, name);
  return (exact != names.end() ? exact : std::ranges::find(names, Printable(name))) - names.begin();
}

void NoteBadSample(const Request& request, const std::string& problem, Source& source) {
  Require(request.spec.on_bad_sample() == "skip", problem,
          ". Repair or remove it, or set data.on_bad_sample: skip.");
  if (source.skipped++ == 0) source.first_skipped = problem;
}

Source ReadSource(const v1::DataFiles& files, const std::string& key, const Request& request) {
  std::vector<std::string> labels(files.label_shards().begin(), files.label_shards().end());
  if (!files.labels().empty()) labels = {files.labels()};
  Source source =
      Inside(key + ".inputs", [&] { return ReadInputs(files, request, labels.empty()); });
  if (!labels.empty()) {
    Require(source.skipped == 0, key,
            ".labels: samples were skipped, so a separate file of labels no longer "
            "fits. Repair them: ",
            source.first_skipped);
    source.labels = Inside(key + ".labels", [&] { return ReadArrays(PlacesOf(labels), true); });
  }
  for (const Array& input : source.inputs)
    Inside(key, [&] { RequireSameShards(input, source.labels.value_or(source.inputs[0])); });
  if (!request.labelled) source.labels.reset();
  return source;
}

}  // namespace ddp::engine
