#include "worker/engine/data/source_memo.h"

#include <nlohmann/json.hpp>

#include "ddp/v1/job_spec.pb.h"
#include "worker/engine/data/image_folder.h"

namespace ddp::engine {
namespace {

// The first piece says what the others are. It is CBOR, since names need not be UTF-8.
std::vector<Pages> ToPieces(const Source& source) {
  std::vector<Pages> pieces(1);
  nlohmann::json outline = {{"classes", source.schema.classes},
                            {"columns", source.schema.columns},
                            {"skipped", source.skipped},
                            {"why", source.first_skipped},
                            {"has labels", source.labels.has_value()}};
  std::vector<Array> arrays = source.inputs;
  if (source.labels) arrays.push_back(*source.labels);
  for (const Array& array : arrays) {
    outline["arrays"].push_back({array.name, array.type.kind, array.type.size, array.shape});
    pieces.push_back(array.memory);
  }
  if (source.images) {
    outline["images"] = {source.images->digest(), source.images->decoded()};
    std::ranges::copy(source.images->tables(), std::back_inserter(pieces));
  }
  std::string bytes;
  nlohmann::json::to_cbor(outline, bytes);
  pieces[0] = PagesOf(bytes);
  return pieces;
}

Source FromPieces(const std::vector<Pages>& pieces) {
  nlohmann::json outline = nlohmann::json::from_cbor(std::string(pieces.at(0).text()));
  Source source = {.schema = {outline["classes"], outline["columns"]},
                   .skipped = outline["skipped"],
                   .first_skipped = outline["why"]};
  size_t next = 1;
  for (const nlohmann::json& array : outline["arrays"])
    source.inputs.push_back(Array::Within(array[0], pieces.at(next++), 0,
                                          {array[1].get<char>(), array[2]}, array[3].get<Shape>()));
  if (outline["has labels"]) {
    source.labels = source.inputs.back();
    source.inputs.pop_back();
  }
  if (const nlohmann::json& images = outline["images"]; !images.empty())
    source.images =
        std::make_shared<ImageFolder>(pieces.at(next), pieces.at(next + 1), pieces.at(next + 2),
                                      images[0].get<std::string>(), images[1].get<std::string>());
  return source;
}

}  // namespace

Memo MemoFor(const v1::DataFiles& files, const Request& request) {
  std::vector<std::string> paths(files.inputs().begin(), files.inputs().end());
  paths.insert(paths.end(), files.label_shards().begin(), files.label_shards().end());
  if (!files.labels().empty()) paths.push_back(files.labels());
  Memo memo =
      Memo::For(paths).With(files.SerializeAsString()).With(request.spec.SerializeAsString());
  memo = memo.With(absl::StrCat(request.labelled, request.has_classes, request.takes_integers,
                                request.shifts_tokens, request.schema.has_value()));
  const Schema schema = request.schema.value_or(Schema());
  for (const auto* names : {&request.input_names, &schema.classes, &schema.columns}) {
    for (const std::string& name : *names) memo = memo.With(name);
    memo = memo.With("end of the list");
  }
  return memo;
}

Source RecallSource(const Memo& memo, const std::function<Source()>& read) {
  return memo.keeps() ? FromPieces(memo.With("source").Recall([&] { return ToPieces(read()); }))
                      : read();
}

}  // namespace ddp::engine
