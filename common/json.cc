#include "common/json.h"

#include <charconv>
#include <map>

#include <absl/strings/escaping.h>
#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>
#include <nlohmann/json.hpp>

namespace ddp {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using Json = nlohmann::ordered_json;

Json MessageToJson(const Message& message);

// The double that prints as the float's shortest form: 0.1f gives 0.1, not 0.10000000149.
double Widen(float value) {
  char text[32];
  const char* end = std::to_chars(text, text + sizeof text, value).ptr;
  double wide = value;
  std::from_chars(text, end, wide);
  return wide;
}

// Element `index` of a repeated field, or the value of a singular one.
Json ValueToJson(const Message& message, const FieldDescriptor* field, int index) {
  const auto* access = message.GetReflection();
#define DDP_GET(Type)                                                      \
  (field->is_repeated() ? access->GetRepeated##Type(message, field, index) \
                        : access->Get##Type(message, field))
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return DDP_GET(Int32);
    case FieldDescriptor::CPPTYPE_INT64:
      return DDP_GET(Int64);
    case FieldDescriptor::CPPTYPE_UINT32:
      return DDP_GET(UInt32);
    case FieldDescriptor::CPPTYPE_UINT64:
      return DDP_GET(UInt64);
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return DDP_GET(Double);
    case FieldDescriptor::CPPTYPE_FLOAT:
      return Widen(DDP_GET(Float));
    case FieldDescriptor::CPPTYPE_BOOL:
      return DDP_GET(Bool);
    case FieldDescriptor::CPPTYPE_ENUM:
      return DDP_GET(Enum)->name();
    case FieldDescriptor::CPPTYPE_STRING:
      return field->type() == FieldDescriptor::TYPE_BYTES ? absl::Base64Escape(DDP_GET(String))
                                                          : DDP_GET(String);
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MessageToJson(DDP_GET(Message));
  }
#undef DDP_GET
  return nullptr;
}

Json MessageToJson(const Message& message) {
  const auto* access = message.GetReflection();
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (field->is_map()) {
      std::map<std::string, Json> sorted;
      for (int j = 0; j < access->FieldSize(message, field); ++j) {
        const Json entry = ValueToJson(message, field, j);
        sorted[entry.value("key", "")] = entry.value("value", Json());
      }
      object[field->name()] = sorted;
    } else if (field->is_repeated()) {
      Json& list = object[field->name()] = Json::array();
      for (int j = 0; j < access->FieldSize(message, field); ++j) {
        list.push_back(ValueToJson(message, field, j));
      }
    } else if (!field->has_presence() || access->HasField(message, field)) {
      object[field->name()] = ValueToJson(message, field, 0);
    }
  }
  return object;
}

std::string Dump(const Json& json, JsonStyle style) {
  return json.dump(style == JsonStyle::kIndented ? 2 : -1, ' ', /*ensure_ascii=*/true,
                   Json::error_handler_t::replace);
}

}  // namespace

std::string ToJson(const Message& message, JsonStyle style) {
  return Dump(MessageToJson(message), style);
}

std::string ErrorJson(absl::string_view message) {
  return Dump({{"error", std::string(message)}}, JsonStyle::kOneLine);
}

}  // namespace ddp
