#include "worker/engine/onnx/record.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <google/protobuf/unknown_field_set.h>

#include "common/base/require.h"

namespace ddp::engine {
namespace {

// A line for each tensor: its kind and its names, with tabs between them.
void ReadOwnRecord(const std::string& text, Record& record) {
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> words = absl::StrSplit(line, '\t');
    if (words.size() < 2) continue;
    Record::Tensors& tensors = words[0] == "buffer" ? record.buffers : record.parameters;
    tensors[words[1]].assign(words.begin() + 2, words.end());
    if (words[0] == "frozen") record.frozen.insert(words[1]);
  }
}

// Lines such as "p_fc_weight: PARAMETER target='fc.weight'".
void ReadSignature(const std::string& text, Record& record) {
  record.exists = true;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::vector<std::string> parts = absl::StrSplit(line, '\'');
    if (parts.size() < 3) continue;
    if (absl::StrContains(parts[0], ": PARAMETER ")) record.parameters[parts[1]];
    if (absl::StrContains(parts[0], ": BUFFER ")) record.buffers[parts[1]];
    if (absl::StrContains(parts[2], "persistent=False")) record.unsaved.insert(parts[1]);
  }
}

}  // namespace

Record ReadRecord(const onnx::ModelProto& model) {
  constexpr int kGraphMetadataField = 16;  // Newer than some ONNX libraries, so read by number.
  Record record;
  const google::protobuf::UnknownFieldSet& unknown = model.graph().unknown_fields();
  const auto* field = onnx::GraphProto::descriptor()->FindFieldByNumber(kGraphMetadataField);
  const auto* access = onnx::GraphProto::GetReflection();
  std::vector<std::string> entries;
  for (int i = 0; field != nullptr && i < access->FieldSize(model.graph(), field); ++i)
    entries.push_back(access->GetRepeatedMessage(model.graph(), field, i).SerializeAsString());
  for (int i = 0; i < unknown.field_count(); ++i) {
    if (unknown.field(i).number() == kGraphMetadataField &&
        unknown.field(i).type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      entries.emplace_back(unknown.field(i).length_delimited());
    }
  }
  for (const std::string& bytes : entries) {
    onnx::StringStringEntryProto entry;
    if (entry.ParseFromString(bytes) && entry.key().ends_with("ExportedProgram.graph_signature"))
      ReadSignature(entry.value(), record);
  }
  for (const auto& entry : model.metadata_props()) {
    absl::string_view version = entry.key();
    if (!absl::ConsumePrefix(&version, "ddpctl.tensors.v")) continue;
    Require(version == "1" || version == "2", "a newer ddpctl has exported it. Upgrade this one.");
    record = {.exists = true, .version = version[0] - '0'};
    ReadOwnRecord(entry.value(), record);
  }
  return record;
}

}  // namespace ddp::engine
