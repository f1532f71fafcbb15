#include "common/job/json.h"

#include <charconv>
#include <cmath>
#include <map>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>
#include <nlohmann/json.hpp>

namespace ddp {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// It writes as it goes: building a tree first took most of a large status's time.
class Writer {
 public:
  explicit Writer(JsonStyle style) : indented_(style == JsonStyle::kIndented) {}

  std::string Take() { return std::move(text_); }

  void Object(const Message& message) {
    const auto* access = message.GetReflection();
    const auto* type = message.GetDescriptor();
    Open('{');
    for (int i = 0; i < type->field_count(); ++i) {
      const FieldDescriptor* field = type->field(i);
      if (field->has_presence() && !access->HasField(message, field)) continue;
      Key(field->name());
      if (field->is_map()) {
        Map(message, field);
      } else if (field->is_repeated()) {
        Open('[');
        for (int j = 0; j < access->FieldSize(message, field); ++j)
          Next(), Value(message, field, j);
        Close(']');
      } else {
        Value(message, field, 0);
      }
    }
    Close('}');
  }

 private:
  void Map(const Message& message, const FieldDescriptor* field) {
    std::map<std::string, const Message*> sorted;
    for (int i = 0; i < message.GetReflection()->FieldSize(message, field); ++i) {
      const Message& entry = message.GetReflection()->GetRepeatedMessage(message, field, i);
      sorted[entry.GetReflection()->GetString(entry, field->message_type()->map_key())] = &entry;
    }
    Open('{');
    for (const auto& [key, entry] : sorted)
      Key(key), Value(*entry, field->message_type()->map_value(), 0);
    Close('}');
  }

  // Element `index` of a repeated field, or the value of a singular one.
  void Value(const Message& message, const FieldDescriptor* field, int index) {
    const auto* access = message.GetReflection();
#define DDP_GET(Type)                                                      \
  (field->is_repeated() ? access->GetRepeated##Type(message, field, index) \
                        : access->Get##Type(message, field))
    switch (field->cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return absl::StrAppend(&text_, DDP_GET(Int32));
      case FieldDescriptor::CPPTYPE_INT64:
        return absl::StrAppend(&text_, DDP_GET(Int64));
      case FieldDescriptor::CPPTYPE_UINT32:
        return absl::StrAppend(&text_, DDP_GET(UInt32));
      case FieldDescriptor::CPPTYPE_UINT64:
        return absl::StrAppend(&text_, DDP_GET(UInt64));
      case FieldDescriptor::CPPTYPE_DOUBLE:
        return Real(DDP_GET(Double));
      case FieldDescriptor::CPPTYPE_FLOAT:
        return Real(DDP_GET(Float));
      case FieldDescriptor::CPPTYPE_BOOL:
        return absl::StrAppend(&text_, DDP_GET(Bool) ? "true" : "false");
      case FieldDescriptor::CPPTYPE_ENUM:
        return Text(DDP_GET(Enum)->name());
      case FieldDescriptor::CPPTYPE_STRING:
        return Text(field->type() == FieldDescriptor::TYPE_BYTES
                        ? absl::Base64Escape(DDP_GET(String))
                        : DDP_GET(String));
      case FieldDescriptor::CPPTYPE_MESSAGE:
        return Object(DDP_GET(Message));
    }
#undef DDP_GET
  }

  // The shortest form that reads back as the same T, and never as an integer.
  template <typename T>
  void Real(T value) {
    if (!std::isfinite(value)) return absl::StrAppend(&text_, "null");
    char digits[32];
    const absl::string_view form(digits,
                                 std::to_chars(digits, std::end(digits), value).ptr - digits);
    absl::StrAppend(&text_, form, form.find_first_of(".e") == absl::string_view::npos ? ".0" : "");
  }

  void Text(const std::string& text) {
    const auto is_plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
    if (std::all_of(text.begin(), text.end(), is_plain)) {
      ((text_ += '"') += text) += '"';
    } else {
      text_ += JsonString(text);
    }
  }

  void Key(const std::string& name) {
    Next();
    Text(name);
    text_ += indented_ ? ": " : ":";
  }

  void Open(char bracket) { text_ += bracket, ++depth_, empty_ = true; }
  void Close(char bracket) {
    --depth_;
    if (!std::exchange(empty_, false)) NewLine();
    text_ += bracket;
  }
  void Next() {
    if (!std::exchange(empty_, false)) text_ += ',';
    NewLine();
  }
  void NewLine() {
    if (indented_) (text_ += '\n').append(2 * depth_, ' ');
  }

  bool indented_;
  std::string text_;
  size_t depth_ = 0;
  bool empty_ = false;  // The innermost open object or array.
};

}  // namespace

std::string ToJson(const Message& message, JsonStyle style) {
  Writer writer(style);
  writer.Object(message);
  return writer.Take();
}

std::string JsonString(absl::string_view text) {
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
}

std::string ErrorJson(absl::string_view message) {
  return "{\"error\":" + JsonString(message) + "}";
}

}  // namespace ddp
