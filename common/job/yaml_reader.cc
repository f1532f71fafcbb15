#include "common/job/yaml_reader.h"

#include <cmath>
#include <limits>
#include <set>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <yaml-cpp/yaml.h>

#include "common/base/text.h"
#include "common/job/job_check.h"

namespace ddp {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

std::string Join(const std::string& parent, const std::string& name) {
  return parent.empty() ? name : absl::StrCat(parent, ".", name);
}

std::vector<std::string> KeysOf(const Descriptor* type) {
  std::vector<std::string> keys;
  keys.reserve(type->field_count());
  for (int i = 0; i < type->field_count(); ++i) keys.push_back(type->field(i)->name());
  return keys;
}

// The dotted key of a field called `folded` anywhere in the job, or "".
std::string FindAnywhere(const Descriptor* type, const std::string& folded) {
  for (int i = 0; i < type->field_count(); ++i) {
    const FieldDescriptor* field = type->field(i);
    if (FoldSpelling(field->name()) == folded) return field->name();
    if (field->message_type() == nullptr || field->is_map()) continue;
    const std::string inner = FindAnywhere(field->message_type(), folded);
    if (!inner.empty()) return Join(field->name(), inner);
  }
  return "";
}

absl::StatusOr<const FieldDescriptor*> FindField(const Descriptor* type, const std::string& parent,
                                                 const std::string& name) {
  std::string folded = FoldSpelling(name);
  for (int i = 0; i < type->field_count(); ++i) {
    if (FoldSpelling(type->field(i)->name()) == folded) return type->field(i);
  }
  // Names from other trainers, which no edit distance would find.
  if (folded == "batchsize" || folded == "batch") folded = "globalbatch";
  if (folded == "learningrate") folded = "lr";
  const std::string elsewhere = FindAnywhere(v1::JobSpec::descriptor(), folded);
  return BadInput("unknown key ", Quoted(name), parent.empty() ? "" : " in ", parent, ". ",
                  elsewhere.empty() ? Suggestion(name, KeysOf(type))
                                    : absl::StrCat("Did you mean \"", elsewhere, "\"?"));
}

std::string Describe(const YAML::Node& node) {
  if (node.IsScalar()) return Quoted(node.Scalar());
  return node.IsSequence() ? "a list" : node.IsMap() ? "a group of keys" : "empty";
}

std::string WithoutUnderscores(std::string text) {
  std::erase(text, '_');
  return text;
}

bool Parse(const std::string& text, double& value) {
  return absl::SimpleAtod(WithoutUnderscores(text), &value);
}

bool Parse(const std::string& text, bool& value) {
  const std::string word = absl::AsciiStrToLower(text);
  value = word == "true" || word == "yes" || word == "on";
  return value || word == "false" || word == "no" || word == "off";
}

// Also takes 1e5 and 256.0. "1.000" is refused: in much of the world it is a thousand.
template <typename Integer>
bool Parse(const std::string& text, Integer& value) {
  if (absl::SimpleAtoi(WithoutUnderscores(text), &value)) return true;
  constexpr double kLargestExact = 9e15;
  double real = 0;
  if (text.ends_with(".000") || !Parse(text, real) || real != std::floor(real) ||
      std::abs(real) > kLargestExact ||
      real < static_cast<double>(std::numeric_limits<Integer>::min()) ||
      real > static_cast<double>(std::numeric_limits<Integer>::max())) {
    return false;
  }
  value = static_cast<Integer>(real);
  return true;
}

// Sets or appends to `field`, or returns what the value should have been.
const char* SetField(const YAML::Node& node, const FieldDescriptor* field, Message& message) {
  const auto* access = message.GetReflection();
#define DDP_STORE(Type, Name, expected)                               \
  if (Type value{}; node.IsScalar() && Parse(node.Scalar(), value)) { \
    field->is_repeated() ? access->Add##Name(&message, field, value)  \
                         : access->Set##Name(&message, field, value); \
    return nullptr;                                                   \
  }                                                                   \
  return expected
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      DDP_STORE(int32_t, Int32, "a whole number, such as 2");
    case FieldDescriptor::CPPTYPE_INT64:
      DDP_STORE(int64_t, Int64, "a whole number, such as 256");
    case FieldDescriptor::CPPTYPE_UINT64:
      DDP_STORE(uint64_t, UInt64, "a whole number, 0 or more");
    case FieldDescriptor::CPPTYPE_DOUBLE:
      DDP_STORE(double, Double, "a number, such as 0.05 or 1e-3");
    case FieldDescriptor::CPPTYPE_BOOL:
      DDP_STORE(bool, Bool, "true or false");
    default:
      if (!node.IsScalar()) return "text";
      field->is_repeated() ? access->AddString(&message, field, node.Scalar())
                           : access->SetString(&message, field, node.Scalar());
      return nullptr;
  }
#undef DDP_STORE
}

// JSON writes a character beyond U+FFFF as two escapes, which yaml-cpp refuses.
std::string WithoutSurrogateEscapes(const std::string& text) {
  std::string rewritten;
  for (size_t at = 0; at < text.size(); ++at) {
    const absl::string_view next = absl::string_view(text).substr(at, 12);
    uint32_t high = 0;
    uint32_t low = 0;
    if (next.size() == 12 && absl::StartsWith(next, "\\u") && next.substr(6, 2) == "\\u" &&
        absl::SimpleHexAtoi(next.substr(2, 4), &high) && high >> 10 == 0x36 &&
        absl::SimpleHexAtoi(next.substr(8, 4), &low) && low >> 10 == 0x37) {
      absl::StrAppendFormat(&rewritten, "\\U%08x",
                            0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff));
      at += 11;
      continue;
    }
    rewritten += text[at];
    if (absl::StartsWith(next, "\\\\")) rewritten += text[++at];
  }
  return rewritten;
}

const char* SyntaxHint(const std::string& text) {
  if (absl::StrContains(text, "```")) return "Remove the ``` lines of a Markdown fence.";
  if (absl::StrContains(text, "\xc2\xa0"))
    return "Replace its non-breaking spaces with plain ones.";
  if (absl::StrContains(text, " //") || absl::StrContains(text, "\n//"))
    return "Begin comments with #, not //.";
  if (absl::StrContains(text, " *") || absl::StrContains(text, "[*"))
    return "Put a pattern that begins with * in quotes.";
  return "Check brackets, quotes and indentation (spaces, not tabs).";
}

class Reader {
 public:
  Reader(Origin source, Origins& origins) : source_(std::move(source)), origins_(origins) {}

  absl::Status ReadMessage(const YAML::Node& node, const std::string& key, Message& message) {
    std::set<const void*> seen;
    for (const auto& entry : node) {
      const std::string place = PlaceOf(entry.first);
      if (!entry.first.IsScalar()) return BadInput(place, ": a key must be a plain word.");
      DDP_ASSIGN_OR_RETURN(
          const FieldDescriptor* field,
          Within(place, FindField(message.GetDescriptor(), key, entry.first.Scalar())));
      const std::string inner = Join(key, field->name());
      if (!seen.insert(field).second) {
        return BadInput(place, ": ", inner, " was already given at ", origins_[inner].place,
                        ". Remove one.");
      }
      if (const auto* group = field->real_containing_oneof();
          group != nullptr && !seen.insert(group).second) {
        const auto* other = message.GetReflection()->GetOneofFieldDescriptor(message, group);
        return BadInput(place, ": both ", other->name(), " and ", field->name(),
                        " are given. Remove one.");
      }
      DDP_RETURN_IF_ERROR(ReadField(entry.second, inner, place, field, message));
    }
    return absl::OkStatus();
  }

  absl::Status ReadField(const YAML::Node& node, const std::string& key, const std::string& place,
                         const FieldDescriptor* field, Message& message) {
    origins_[key] = {place, source_.in_file};
    message.GetReflection()->ClearField(&message, field);
    if (node.IsNull()) {
      if (!source_.in_file) return absl::OkStatus();  // "--set key=" unsets the key.
      return BadInput(place, ": ", key, " has no value. Give one, or remove the key.");
    }
    if (field->containing_type() == v1::DataFiles::descriptor() && field->name() == "labels") {
      const FieldDescriptor* list = field->containing_type()->FindFieldByName("label_shards");
      message.GetReflection()->ClearField(&message, list);
      if (node.IsSequence()) field = list;
    }
    if (key == "env") return ReadVariables(node, place, static_cast<v1::JobSpec&>(message));
    if (key == "command" && node.IsScalar())
      return ReadWords(node.Scalar(), place, static_cast<v1::JobSpec&>(message));
    const auto* access = message.GetReflection();
    const auto read = [&](const YAML::Node& item) {
      if (field->message_type() == nullptr) return ReadScalar(item, key, place, field, message);
      return ReadGroup(item, key, place,
                       field->is_repeated() ? *access->AddMessage(&message, field)
                                            : *access->MutableMessage(&message, field));
    };
    if (!field->is_repeated() || !node.IsSequence()) return read(node);
    for (const YAML::Node& item : node) DDP_RETURN_IF_ERROR(read(item));
    return absl::OkStatus();
  }

 private:
  std::string PlaceOf(const YAML::Node& node) const {
    return source_.in_file ? absl::StrCat(source_.place, ":", node.Mark().line + 1) : source_.place;
  }

  absl::Status ReadVariables(const YAML::Node& node, const std::string& place,
                             v1::JobSpec& spec) const {
    if (!node.IsMap()) {
      return BadInput(place, ": env must be a group of keys, such as {NAME: value}, not ",
                      Describe(node), ".");
    }
    for (const auto& entry : node) {
      const std::string name = entry.first.Scalar();
      if (!entry.second.IsScalar()) {
        return BadInput(PlaceOf(entry.first), ": env.", name, " must be text, not ",
                        Describe(entry.second), ". Put the value in quotes.");
      }
      if (!spec.mutable_env()->insert({name, entry.second.Scalar()}).second)
        return BadInput(PlaceOf(entry.first), ": env.", name, " is given twice. Remove one.");
    }
    return absl::OkStatus();
  }

  // What a shell would read differently is refused, and not passed on as it is.
  static absl::Status ReadWords(const std::string& line, const std::string& place,
                                v1::JobSpec& spec) {
    const std::string text(absl::StripAsciiWhitespace(line));
    if (const size_t special = text.find_first_of("\"'`\\$|&;<>*\n");
        special != std::string::npos) {
      return BadInput(place, ": command holds ", Quoted(text.substr(special, 1)),
                      ", but no shell reads it. Write it as a list, such as [python3, train.py, "
                      "'a b'].");
    }
    for (const auto word : absl::StrSplit(text, absl::ByAnyChar(" \t"), absl::SkipEmpty()))
      spec.add_command(std::string(word));
    return absl::OkStatus();
  }

  absl::Status ReadGroup(const YAML::Node& node, const std::string& key, const std::string& place,
                         Message& group) {
    if (node.IsMap()) return ReadMessage(node, key, group);
    const Descriptor* type = group.GetDescriptor();
    if (type != v1::WorkerRange::descriptor()) {
      return BadInput(place, ": ", key, " must be a group of keys, such as {",
                      type->field(0)->name(), ": ...}, not ", Describe(node), ".");
    }
    // "workers: 2" stands for {min: 2, max: 2}.
    DDP_RETURN_IF_ERROR(ReadScalar(node, key, place, type->FindFieldByName("min"), group));
    return ReadScalar(node, key, place, type->FindFieldByName("max"), group);
  }

  static absl::Status ReadScalar(const YAML::Node& node, const std::string& key,
                                 const std::string& place, const FieldDescriptor* field,
                                 Message& message) {
    const char* expected = SetField(node, field, message);
    if (expected == nullptr) return absl::OkStatus();
    return BadInput(place, ": ", key, " must be ", expected, ", not ", Describe(node), ".");
  }

  Origin source_;
  Origins& origins_;
};

}  // namespace

absl::Status ReadJobYaml(const std::string& text, const std::string& file, v1::JobSpec& spec,
                         Origins& origins) {
  std::vector<YAML::Node> documents;
  try {
    const size_t start = text.find_first_not_of(" \t\r\n\xef\xbb\xbf");
    const bool is_json = start != std::string::npos && text[start] == '{';
    documents = YAML::LoadAll(is_json ? WithoutSurrogateEscapes(text) : text);
  } catch (const YAML::Exception& error) {
    return BadInput(file, ":", error.mark.line + 1, ": not valid YAML or JSON: ", error.msg, ". ",
                    SyntaxHint(text));
  }
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.size() > 1) {
    return BadInput(file, ":", documents[1].Mark().line + 1,
                    ": a second document begins here. Keep one job a file.");
  }
  if (documents.empty() || !documents[0].IsMap()) {
    return BadInput(file, " is not a job file. It should hold keys, such as \"model: net.onnx\".");
  }
  return Reader({file, true}, origins).ReadMessage(documents[0], "", spec);
}

absl::Status ApplyOverride(const std::string& assignment, v1::JobSpec& spec, Origins& origins) {
  const std::string place = "--set " + assignment;
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos) {
    return BadInput(place, ": write it as key=value, such as optimizer.lr=0.1.");
  }
  if (absl::StartsWithIgnoreCase(assignment, "env.")) {
    (*spec.mutable_env())[assignment.substr(4, equals - 4)] = assignment.substr(equals + 1);
    origins["env"] = {place, false};
    return absl::OkStatus();
  }
  Message* message = &spec;
  const FieldDescriptor* field = nullptr;
  std::string key;
  const std::vector<std::string> names = absl::StrSplit(assignment.substr(0, equals), '.');
  for (const std::string& name : names) {
    if (field != nullptr) {
      if (field->message_type() == nullptr) return BadInput(place, ": ", key, " holds no keys.");
      if (field->is_repeated())
        return BadInput(place, ": ", key, " is a list. Set all of it at once.");
      message = message->GetReflection()->MutableMessage(message, field);
    }
    DDP_ASSIGN_OR_RETURN(field, Within(place, FindField(message->GetDescriptor(), key, name)));
    key = Join(key, field->name());
  }
  const std::string value = assignment.substr(equals + 1);
  try {
    const bool is_list = field->is_repeated() && (value.empty() || value.starts_with('['));
    const bool is_text = field->cpp_type() == FieldDescriptor::CPPTYPE_STRING && !is_list;
    const YAML::Node node = is_text ? YAML::Node(value) : YAML::Load(value);
    return Reader({place, false}, origins).ReadField(node, key, place, field, *message);
  } catch (const YAML::Exception& error) {
    return BadInput(place, ": the value is not valid YAML: ", error.msg, ".");
  }
}

}  // namespace ddp
