#pragma once

#include <string>

#include <absl/strings/string_view.h>

namespace google::protobuf {
class Message;
}

namespace ddp {

enum class JsonStyle { kOneLine, kIndented };

// Protobuf's JSON mapping with the fields' own names and their defaults, except that 64-bit
// integers are numbers. Protobuf's parsers accept that, and scripts expect it.
std::string ToJson(const google::protobuf::Message& message, JsonStyle style);

// In quotes, and all ASCII.
std::string JsonString(absl::string_view text);

// {"error": message}
std::string ErrorJson(absl::string_view message);

}  // namespace ddp
